from ortsweep.config.plan import Plan
from ortsweep.job import job
from ortsweep.reporting.pruning import prune_sweep

with job(snakemake.log[0]):
    prune_sweep(Plan.load(snakemake.params.plan))
