from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.report.page import write_report
    from ortsweep.sweep.plan import Plan

    write_report(Plan.load(snakemake.params.plan))
