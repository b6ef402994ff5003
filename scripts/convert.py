from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.convert import convert
    from ortsweep.sweep.trial import Trial

    convert(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
