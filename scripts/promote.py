from ortsweep.logs import job
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.promotion import promote

with job(snakemake.log[0]):
    promote(Plan.load(snakemake.params.plan), float(snakemake.wildcards.stop))
