from pathlib import Path

from ortsweep.cluster.preflight import preflight
from ortsweep.cluster.site import site_of_this_job
from ortsweep.job import job

with job(snakemake.log[0]):
    given = snakemake.params
    preflight(given.device, given.executor, given.backend, site_of_this_job(), Path(snakemake.output[0]))
