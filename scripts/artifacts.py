from ortsweep.config.trial import Trial
from ortsweep.graph.artifacts import build_artifacts
from ortsweep.job import job

with job(snakemake.log[0]):
    build_artifacts(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
