from ortsweep.config.trial import Trial
from ortsweep.graph.artifacts import build_artifacts
from ortsweep.job import job

with job(snakemake.log[0]):
    trial = Trial.from_shared_settings(snakemake.params.settings)
    build_artifacts(trial, snakemake.threads, snakemake.params.for_torch)
