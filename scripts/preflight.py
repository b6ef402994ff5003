from pathlib import Path

from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.preflight import preflight
    from ortsweep.slurm.site import site_of_this_job

    given = snakemake.params
    preflight(given.device, given.executor, given.backend, site_of_this_job(), Path(snakemake.output[0]))
