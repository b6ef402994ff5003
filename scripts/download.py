from pathlib import Path

from ortsweep.data.download import download
from ortsweep.logs import job

with job(snakemake.log[0]):
    download(snakemake.params.url, snakemake.wildcards.checksum, Path(snakemake.output.file))
