from ortsweep.config.trial import Trial
from ortsweep.data.convert import convert
from ortsweep.job import job

with job(snakemake.log[0]):
    convert(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
