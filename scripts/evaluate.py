from ortsweep.jobs.forks.client import run_on_trial

job = snakemake.log[0], snakemake.params.config, snakemake.threads
if extension := snakemake.wildcards.get("extension"):
    run_on_trial("ortsweep.jobs.evaluate_extension:evaluate_extension_rule", *job, snakemake.params.plan, extension)
else:
    run_on_trial("ortsweep.jobs.evaluate:evaluate_rule", *job)
