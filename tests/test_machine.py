import os

import psutil
import pytest

from ortsweep import machine
from ortsweep.errors import OutOfMemory
from ortsweep.parallel import launch
from support import project


@pytest.fixture(autouse=True)
def outside_any_allocation(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def system_with(root, groups, files):
    """A root folder with 2 kB of swap, in which this process is in these control groups."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (
        files | {"proc/self/cgroup": groups, "proc/meminfo": "SwapCached: 1 kB\nSwapTotal:  2 kB"}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_without_limits_it_is_the_whole_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    files = {"memory.max": "max", "cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    root = system_with(tmp_path, "0::/", files)
    assert machine.total_memory(root) == psutil.virtual_memory().total == machine.usable_memory(root) - 2048
    assert machine.usable_cpus(root) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize("backend", ["gloo", "in_memory", "mpi"])
def test_too_many_local_ranks_are_refused_before_any_starts(backend):
    with pytest.raises(OutOfMemory, match="100,000 ranks, and one machine runs at most 1,024"):
        launch(print, ranks=100_000, backend=backend)


def test_processes_must_fit_into_memory_and_threads_need_not(monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 10**8)
    with pytest.raises(OutOfMemory, match=r"Starting 10 ranks would take 0\.2 GB of memory, and this machine has 0\.1"):
        launch(print, ranks=10)
    assert launch(lambda backend: backend.rank, ranks=10, backend="in_memory") == list(range(10))


@pytest.mark.parametrize("key", ["batch_size", "global_batch_size"])
def test_a_batch_that_no_machine_holds_is_refused(key, workdir):
    project.write_data()
    with pytest.raises(OutOfMemory, match="Reading 1,000,000,000,000 samples for an update"):
        project.run({key: 10**12})


JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.mark.parametrize(
    ("groups", "files", "swap"),
    [
        ("0::/", {"memory.max": 5000}, 2048),
        (f"0::/{JOB}/step_0", {f"{JOB}/memory.max": 5000, f"{JOB}/step_0/memory.max": "max", "memory.max": 9000}, 2048),
        (f"0::/{JOB}", {f"{JOB}/memory.max": 5000, f"{JOB}/memory.swap.max": 0, f"{JOB}0/memory.max": 1}, 0),
        (
            "4:memory:/a/b",
            {"memory/a/memory.limit_in_bytes": 5000, "memory/a/b/memory.memsw.limit_in_bytes": 5100},
            100,
        ),
        ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": 5000}, 2048),
        ("4:memory:/docker/1f/inner", {"memory/inner/memory.limit_in_bytes": 5000}, 2048),
    ],
)
def test_the_tightest_group_around_the_process_limits_memory_and_swap(tmp_path, groups, files, swap):
    root = system_with(tmp_path, groups, files)
    assert (machine.total_memory(root), machine.usable_memory(root)) == (5000, 5000 + swap)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (f"0::/{JOB}/step_0", {f"{JOB}/cpu.max": "250000 100000", f"{JOB}/step_0/cpu.max": "max 100000"}),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 150000, "cpu/a/cpu.cfs_period_us": 50000}),
    ],
)
def test_a_quota_limits_the_cpus(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert machine.usable_cpus(system_with(tmp_path, groups, files)) == 3


@pytest.mark.parametrize(
    "variables", [{"MEM_PER_NODE": "300", "CPUS_ON_NODE": "3"}, {"MEM_PER_CPU": "100", "JOB_CPUS_PER_NODE": "3(x2),8"}]
)
def test_an_allocation_limits_both_without_control_groups(tmp_path, monkeypatch, variables):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    root = system_with(tmp_path, "0::/", {})
    assert (machine.usable_memory(root), machine.usable_cpus(root)) == (300 << 20, 3)
    with pytest.raises(OutOfMemory, match=r"this machine has 0\.3 GB"):
        machine.require_memory(400 << 20, "It", "")
