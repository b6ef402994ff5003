from ortsweep.cluster.site import site_of_this_job
from ortsweep.cluster.training import train_in_job
from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.training.trial import train

with job(snakemake.log[0]):
    trial, stop = Trial.load(snakemake.params.config), float(snakemake.wildcards.get("stop", 0)) or None
    if site := site_of_this_job():
        train_in_job(trial, site, stop)
    else:
        train(trial, snakemake.threads, stop)
