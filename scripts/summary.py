from ortsweep.config.plan import Plan
from ortsweep.job import job
from ortsweep.reporting.summary import summarize

with job(snakemake.log[0]):
    summarize(Plan.load(snakemake.params.plan))
