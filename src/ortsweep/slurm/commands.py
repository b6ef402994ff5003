"""What ortsweep asks of SLURM's commands."""

import functools
import getpass
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass

from ortsweep.errors import UserError

UNREACHABLE = "Unable to contact slurm controller"
_SECONDS_TO_REMEMBER = 10
_SECONDS_OF_PATIENCE = 600
# These would filter a listing or change its form, and a job that is not listed counts as ended.
_PREFERENCES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")


def ask(*command: str) -> str:
    """Runs a SLURM command and returns its output. Raises a UserError if it fails."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or str(error)).strip()
        raise UserError(f"`{' '.join(command)}` failed: {said}.") from None


def describe(job_id: str) -> str:
    """What scontrol knows of a job. It waits for a controller that is restarting, as the job would otherwise fail."""
    deadline = time.monotonic() + _SECONDS_OF_PATIENCE
    while True:
        try:
            return ask("scontrol", "--all", "show", "job", job_id)
        except UserError as error:
            if time.monotonic() > deadline or not re.search(f"{UNREACHABLE}|timed out|Zero Bytes", str(error)):
                raise
        time.sleep(1)


@dataclass(frozen=True)
class SlurmJob:
    """A job's resources as SLURM granted them, which the user may have overridden, and the path of its log."""

    id: str
    nodes: int
    tasks: int
    cpus_per_task: int
    memory_mb: int | None  # on each node
    log: str | None

    @classmethod
    def current(cls) -> "SlurmJob":
        """The job that this process runs in."""
        identifier = os.environ["SLURM_JOB_ID"]
        description = describe(identifier)
        counts = [
            int(found[1]) if (found := re.search(rf"\b{key}=(\d+)", description)) else 1
            for key in ("NumNodes", "NumTasks", "CPUs/Task")
        ]
        memory, log = re.search(r"MinMemoryNode=([\d.]+)([MGT])", description), re.search(r"StdOut=(.+)", description)
        memory_mb = memory and round(float(memory[1]) * 1024 ** "MGT".index(memory[2]))
        return cls(identifier, counts[0], counts[1], counts[2], memory_mb, log and log[1])


def allocatable(partitions: str | None) -> list[tuple[int, int]]:
    """The CPUs and the MB that jobs can have, for each node of these partitions or of the default one.

    sinfo's own figures include what the site reserves for the system.
    """
    rows = [line.split("|") for line in ask("sinfo", "--all", "-h", "-o", "%P|%N").splitlines()]
    chosen = [n for name, n in rows if n and (name.rstrip("*") in partitions.split(",") if partitions else "*" in name)]
    found = []
    nodes = ask("scontrol", "--all", "--oneliner", "show", "node", ",".join(chosen)) if chosen else ""
    for line in nodes.splitlines():
        node = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)(?= |$)", line)}
        if "CPUTot" in node:
            reserved = node.get("CoreSpecCount", 0) * node.get("ThreadsPerCore", 1)
            cpus = min(node.get("CPUEfctv", node["CPUTot"]), node["CPUTot"] - reserved)
            found.append((cpus, node["RealMemory"] - node.get("MemSpecLimit", 0)))
    return found


def squeue(*options: str) -> str:
    """Lists jobs without a heading, those in hidden partitions too."""
    return ask("squeue", "--all", "--noheader", *options)


def is_running(job_id: str) -> bool:
    """Whether the job still holds its nodes. If a cluster is here and does not answer, it is taken to."""
    if not shutil.which("squeue"):
        return False
    try:
        return bool(squeue("-j", job_id, "-t", "RUNNING,COMPLETING,SUSPENDED,STOPPED", "-o", "%i").strip())
    except UserError as error:
        return not re.search("Invalid job id|establish a configuration source", str(error))


def was_unfinished_lately(job_id: str) -> bool:
    """Whether the job was running or queued a few seconds ago. It asks SLURM seldom, however often it is called."""
    return any(job == job_id for job, *_ in _unfinished_jobs(int(time.monotonic() / _SECONDS_TO_REMEMBER)))


def jobs_of(trial_name: str, directory: str) -> list[str]:
    """The ids of the user's unfinished jobs that train this trial and were submitted from `directory`."""
    # Snakemake's plugin names the rule and the trial in a job's comment.
    jobs = _unfinished_jobs(int(time.monotonic() / _SECONDS_TO_REMEMBER))
    return [
        job for job, comment, origin in jobs if origin == directory and re.match(f"rule_.*train.*{trial_name}", comment)
    ]


@functools.lru_cache(1)
def _unfinished_jobs(period: int) -> list[list[str]]:
    try:
        listing = squeue("-u", getpass.getuser(), "-t", "PENDING,RUNNING,SUSPENDED", "-o", "%i|%k|%Z")
    except UserError:  # a job that then starts too early waits for its turn itself
        return []
    return [fields for line in listing.splitlines() if len(fields := line.split("|", 2)) == 3]
