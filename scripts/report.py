from pathlib import Path

from ortsweep.config.trial import Trial
from ortsweep.job import job
from ortsweep.reporting.report import write_report
from ortsweep.reporting.results import read_results

with job(snakemake.log[0]):
    results = read_results(map(Trial.load, snakemake.params.configs), snakemake.params.swept_keys)
    write_report(results, Path(snakemake.output.page))
