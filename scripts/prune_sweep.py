from ortsweep.jobs.prune_sweep import prune_sweep
from ortsweep.logs import job
from ortsweep.sweep.plan import Plan

with job(snakemake.log[0]):
    prune_sweep(Plan.load(snakemake.params.plan))
