from pathlib import Path

from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.reporting.results import read_results
from ortsweep.reporting.summary import write_best, write_summary

with job(snakemake.log[0]):
    results = read_results(map(Trial.load, snakemake.params.configs), snakemake.params.swept_keys)
    write_summary(results, Path(snakemake.output.table))
    write_best(results, Path(snakemake.output.best))
