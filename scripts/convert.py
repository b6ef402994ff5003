from ortsweep.jobs.workers.job import SHARED_RESULT, run

run(
    "apart",
    "ortsweep.jobs.convert:convert",
    SHARED_RESULT,
    snakemake.params.settings,
    snakemake.log[0],
    snakemake.threads,
)
