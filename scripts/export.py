from ortsweep.config.trial import Trial
from ortsweep.graph.export import export
from ortsweep.job import job

with job(snakemake.log[0]):
    export(Trial.from_shared_settings(snakemake.params.settings))
