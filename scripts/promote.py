from ortsweep.config.plan import Plan
from ortsweep.job import job
from ortsweep.reporting.search import promote

with job(snakemake.log[0]):
    promote(Plan.load(snakemake.params.plan), float(snakemake.wildcards.stop))
