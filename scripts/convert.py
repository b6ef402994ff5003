from ortsweep.jobs.forks.client import run_on_shared

run_on_shared("ortsweep.jobs.convert:convert", snakemake.log[0], snakemake.params.settings, snakemake.threads)
