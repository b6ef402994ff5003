from ortsweep.jobs.prune import prune
from ortsweep.logs import job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    prune(Trial.load(snakemake.params.config))
