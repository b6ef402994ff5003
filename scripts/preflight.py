from pathlib import Path

from ortsweep.jobs.preflight import preflight
from ortsweep.logs import job
from ortsweep.slurm.site import site_of_this_job

with job(snakemake.log[0]):
    given = snakemake.params
    preflight(given.device, given.executor, given.backend, site_of_this_job(), Path(snakemake.output[0]))
