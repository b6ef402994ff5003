from ortsweep.jobs.convert import convert
from ortsweep.logs import job
from ortsweep.sweep.trial import Trial

with job(snakemake.log[0]):
    convert(Trial.from_shared_settings(snakemake.params.settings), snakemake.threads)
