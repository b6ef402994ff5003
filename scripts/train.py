from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.training.trial import train

with job(snakemake.log[0]):
    train(Trial.load(snakemake.params.config), snakemake.threads)
