from ortsweep.jobs.workers.job import SHARED_RESULT, run

given = snakemake.params
run(
    "apart",
    "ortsweep.jobs.compile:build_artifacts",
    SHARED_RESULT,
    given.settings,
    snakemake.log[0],
    given.for_torch,
    given.targets,
)
