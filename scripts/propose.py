from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.sweep.plan import Plan
    from ortsweep.sweep.tpe import propose

    propose(Plan.load(snakemake.params.plan))
