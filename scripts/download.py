from pathlib import Path

from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.data.download import download

    download(
        snakemake.params.url, snakemake.params.originals, snakemake.wildcards.checksum, Path(snakemake.output.file)
    )
