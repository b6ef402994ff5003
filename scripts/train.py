from ortsweep.jobs.workers.job import TRIAL, run

job = TRIAL, snakemake.params.config, snakemake.log[0], snakemake.threads
run("training", "ortsweep.jobs.train_rule:train_rule", *job, float(snakemake.wildcards.get("stop", 0)) or None)
