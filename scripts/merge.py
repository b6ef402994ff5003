from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.merge import merge
    from ortsweep.sweep.trial import Trial

    merge(Trial.load(snakemake.params.config))
