from ortsweep.logs import job
from ortsweep.report.summary import summarize
from ortsweep.sweep.plan import Plan

with job(snakemake.log[0]):
    summarize(Plan.load(snakemake.params.plan))
