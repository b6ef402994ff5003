from ortsweep.jobs.workers.job import PLAN, run

stop = float(snakemake.wildcards.stop)
run("records", "ortsweep.sweep.promotion:promote", PLAN, snakemake.params.plan, snakemake.log[0], stop)
