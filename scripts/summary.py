from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.report.summary import summarize
    from ortsweep.sweep.plan import Plan

    summarize(Plan.load(snakemake.params.plan))
