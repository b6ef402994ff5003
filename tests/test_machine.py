import psutil
import pytest

from ortsweep import machine
from ortsweep.errors import OutOfMemory
from ortsweep.parallel import launch
from support import project


def test_the_memory_is_the_whole_machines():
    assert machine.total_memory() == psutil.virtual_memory().total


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


def test_a_containers_limit_and_swap_count_for_what_a_trial_may_use(tmp_path):
    for folder in ("proc", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max\n")
    assert machine.usable_memory(tmp_path) == machine.total_memory()
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("5000\n")
    (tmp_path / "proc/meminfo").write_text("SwapCached: 1 kB\nSwapTotal:  2 kB\n")
    assert machine.usable_memory(tmp_path) == 5000 + 2048
