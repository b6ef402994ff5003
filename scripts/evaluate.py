from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.reporting.evaluation import evaluate

with job(snakemake.log[0]):
    evaluate(Trial.load(snakemake.params.config), snakemake.threads)
