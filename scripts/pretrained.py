from pathlib import Path

from ortsweep.data.hub import fetch
from ortsweep.logs import job
from ortsweep.store.pretrained import Pretrained
from ortsweep.store.products import hub_copy

with job(snakemake.log[0]):
    output_dir = Path(snakemake.output[0]).parents[1]
    with hub_copy(output_dir, snakemake.wildcards.id).making():
        fetch(Pretrained(snakemake.params.kind, snakemake.params.name, output_dir, snakemake.params.key))
