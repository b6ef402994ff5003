from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.reporting.pruning import prune

with job(snakemake.log[0]):
    prune(Trial.load(snakemake.params.config))
