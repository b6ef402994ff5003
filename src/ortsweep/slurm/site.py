"""`slurm/site.yaml`: what a cluster is like."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ortsweep.config.parse import read_yaml, validated
from ortsweep.config.values import Count, Names, Positive, Section, Text, show
from ortsweep.errors import UserError
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.prediction import GB, MB
from ortsweep.slurm import commands
from ortsweep.slurm.options import split_options

SITE_VARIABLE = "ORTSWEEP_SITE"
# SLURM knows a card only by the name that the site gave it.
_OLDER_CARDS = "k[248]0|p40|[pv]100|t4|([gr]tx)?[12]0[678]0|titan|kepler|pascal|volta|turing"
_BEFORE_AMPERE = re.compile(rf"(?<![a-z\d])(tesla|nvidia)?({_OLDER_CARDS})(?!\d)", re.IGNORECASE)


def _minutes(value: Any) -> int:
    """Reads a time limit in the forms of sbatch's --time, or with a unit such as 4h."""
    text = str(value).strip()
    if unit := re.fullmatch(r"(\d+) ?([mhd])", text):
        return int(unit[1]) * {"m": 1, "h": 60, "d": 1440}[unit[2]]
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError("it must be minutes, or a time such as 4h, 12:00:00 or 2-00:00:00")
    parts = [int(part) for part in found[2].split(":")]
    hours, minutes, seconds = ([*parts, 0, 0] if found[1] or len(parts) == 3 else [0, *parts, 0])[:3]
    return int(found[1] or 0) * 1440 + hours * 60 + minutes + (seconds > 0)


class Site(Section):
    """The settings of `slurm/site.yaml`: a cluster's partitions, the size of its nodes, and how jobs start there."""

    partition: Text | None = None
    cpu_partition: Text | None = None
    account: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    reservation: Text | None = None
    cpus_per_node: Positive | None = None
    memory_mb_per_node: Positive | None = None
    cpus_per_cpu_node: Positive | None = None
    memory_mb_per_cpu_node: Positive | None = None
    gpus_per_node: Count = 0
    gpu_type: Text | None = None
    memory_gb_per_gpu: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    trials_per_job: Positive = 25
    trials_per_gpu: Positive | None = None
    time_limit: Annotated[int, Field(ge=1), BeforeValidator(_minutes)] = 240
    seconds_to_save: Annotated[Positive, Field(le=65535)] = 120
    setup: Names = Field([])
    sbatch_options: Text = ""
    srun_options: Text = ""

    def node(self, has_gpus: bool) -> tuple[int, int]:
        """The CPUs and the memory of a node for such a job. `read_site` fills in those that the user left out."""
        if self.cpu_partition and not has_gpus:
            return self.cpus_per_cpu_node or 1, self.memory_mb_per_cpu_node or 1
        return self.cpus_per_node or 1, self.memory_mb_per_node or 1

    @property
    def capacity(self) -> Capacity:
        """The memory that a trial can have on each node."""
        gpu = round(self.memory_gb_per_gpu * GB) if self.memory_gb_per_gpu else None
        has_gpus, names = self.gpus_per_node > 0, self.gpu_type or f"{self.partition} {self.constraint}"
        memory = self.node(False)[1] * MB, self.node(True)[1] * MB
        has_bfloat16 = has_gpus and not _BEFORE_AMPERE.search(names)
        return Capacity(*memory, has_gpus, gpu, is_cluster=True, gpus_have_bfloat16=has_bfloat16)


def site_of_this_job() -> Site | None:
    """The site, or None outside a SLURM job that the workflow submitted."""
    # The main process hands it on in the environment, so that a change to it makes nothing rerun.
    given = os.environ.get(SITE_VARIABLE)
    return Site.model_validate_json(given) if given and "SLURM_JOB_ID" in os.environ else None


def read_site(path: Path) -> Site:
    """Reads and checks a site's file, and asks sinfo for the sizes of nodes that it leaves out."""
    given = read_yaml(path) or {}
    try:
        if not isinstance(given, dict):
            raise UserError("It holds no settings. Write lines such as `partition: gpu`.")
        return _completed(_with_options_as_keys(validated(Site, given)))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _with_options_as_keys(site: Site) -> Site:
    values, others = split_options(site.sbatch_options)
    for key, value in values.items():
        if getattr(site, key) not in (None, value):
            raise UserError(f"{show(key, getattr(site, key))} disagrees with `sbatch_options`. Keep one.")
    return site.model_copy(update=values | {"sbatch_options": others})


def _completed(site: Site) -> Site:
    if site.seconds_to_save >= 60 * site.time_limit:
        raise UserError(f"{show('seconds_to_save', site.seconds_to_save)} leaves no time to train. Raise `time_limit`.")
    if (site.trials_per_gpu or 1) > site.trials_per_job:
        raise UserError(f"{show('trials_per_gpu', site.trials_per_gpu)} is above `trials_per_job`. Raise that.")
    for key in ("gpu_type", "memory_gb_per_gpu", "trials_per_gpu"):
        if getattr(site, key) and (key, getattr(site, key)) != ("trials_per_gpu", 1) and not site.gpus_per_node:
            raise UserError(f"{show(key, getattr(site, key))} has no effect without `gpus_per_node`. Set that.")
    if (site.cpus_per_cpu_node or site.memory_mb_per_cpu_node) and not site.cpu_partition:
        raise UserError("The sizes of a `cpu_node` have no effect without `cpu_partition`. Set that, or remove them.")
    site = _with_sizes(site, "partition", "cpus_per_node", "memory_mb_per_node")
    return (
        _with_sizes(site, "cpu_partition", "cpus_per_cpu_node", "memory_mb_per_cpu_node")
        if site.cpu_partition
        else site
    )


def _with_sizes(site: Site, partition_key: str, *keys: str) -> Site:
    """Fills in the CPUs and the memory that are not given, from what jobs can have of the partition's smallest node."""
    if all(getattr(site, key) for key in keys):
        return site
    partition, remedy = getattr(site, partition_key), f"Correct `{partition_key}`, or set `{keys[0]}` and `{keys[1]}`."
    try:
        nodes = commands.allocatable(partition)
    except UserError as error:
        raise UserError(f"{error} {remedy}") from None
    if not nodes:
        raise UserError(f"sinfo lists no nodes for {show(partition_key, partition)}. {remedy}")
    smallest = map(min, zip(*nodes, strict=True))
    return site.model_copy(update={key: getattr(site, key) or size for key, size in zip(keys, smallest, strict=True)})
