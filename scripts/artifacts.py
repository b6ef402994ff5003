from ortsweep.jobs.compile import build_artifacts
from ortsweep.logs import job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    trial = Trial.from_shared_settings(snakemake.params.settings)
    build_artifacts(trial, for_torch=snakemake.params.for_torch)
