from ortsweep.config.plan import Plan
from ortsweep.job import job
from ortsweep.reporting.report import write_report

with job(snakemake.log[0]):
    write_report(Plan.load(snakemake.params.plan))
