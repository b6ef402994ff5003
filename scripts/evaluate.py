from ortsweep.jobs.workers.job import TRIAL, run

job = TRIAL, snakemake.params.config, snakemake.log[0], snakemake.threads
if extension := snakemake.wildcards.get("extension"):
    run("apart", "ortsweep.jobs.evaluate_extension:evaluate_extension_rule", *job, snakemake.params.plan, extension)
else:
    run("evaluation", "ortsweep.jobs.evaluate:evaluate_rule", *job)
