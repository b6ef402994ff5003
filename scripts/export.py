from ortsweep.jobs.export import export
from ortsweep.logs import job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    export(Trial.from_shared_settings(snakemake.params.settings))
