from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.guard import guard
    from ortsweep.sweep.trial import Trial

    guard(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
