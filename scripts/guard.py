from ortsweep.jobs.guard import guard
from ortsweep.logs import job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    guard(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
