from ortsweep.jobs.train import train
from ortsweep.jobs.train_on_slurm import train_in_job
from ortsweep.logs import job
from ortsweep.slurm.site import site_of_this_job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    trial, stop = Trial.load(snakemake.params.config), float(snakemake.wildcards.get("stop", 0)) or None
    if site := site_of_this_job():
        train_in_job(trial, site, stop)
    else:
        train(trial, snakemake.threads, stop)
