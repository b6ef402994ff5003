from ortsweep.logs import job
from ortsweep.report.page import write_report
from ortsweep.sweep.plan import Plan

with job(snakemake.log[0]):
    write_report(Plan.load(snakemake.params.plan))
