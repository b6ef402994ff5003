from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.prune_sweep import prune_sweep
    from ortsweep.sweep.plan import Plan

    prune_sweep(Plan.load(snakemake.params.plan))
