from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.sweep.plan import Plan
    from ortsweep.sweep.promotion import promote

    promote(Plan.load(snakemake.params.plan), float(snakemake.wildcards.stop))
