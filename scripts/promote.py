from ortsweep.logs import job
from ortsweep.sweep.halving import promote
from ortsweep.sweep.plan import Plan

with job(snakemake.log[0]):
    promote(Plan.load(snakemake.params.plan), float(snakemake.wildcards.stop))
