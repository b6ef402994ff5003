from ortsweep.jobs.evaluate import evaluate
from ortsweep.logs import job
from ortsweep.slurm.site import site_of_this_job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    evaluate(Trial.load(snakemake.params.config), snakemake.threads, site_of_this_job())
