import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from parallel import programs

from ortsweep.errors import UserError
from ortsweep.parallel import RankError, launch, stop_requests

pytestmark = pytest.mark.slow

PATIENCE = 60  # seconds, after which a test gives up instead of hanging


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def survivors(folder):
    pids = [int(file.stem) for file in folder.glob("*.pid")]
    assert pids
    alive = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
    return alive


@contextmanager
def launcher(folder, call):
    """A script in a process group of its own, with ranks that have all started."""
    script = folder / "script.py"
    script.write_text(
        "import json, pathlib, sys\n"
        "from ortsweep.parallel import launch\n"
        "from parallel.programs import hold_the_interpreter, wait_for_signals\n"
        "folder = pathlib.Path(__file__).parent\n"
        "def defined_in_the_script(*args):\n"
        "    return wait_for_signals(*args)\n"
        "if __name__ == '__main__':\n"
        f"    print(json.dumps([{call}, 'torch' in sys.modules]))\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, script], stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as process:
        try:
            assert eventually(lambda: (folder / "ready").exists() or process.poll() is not None)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("backend", "how", "error", "message"),
    [
        ("gloo", "user_error", UserError, r"^Mend the config\.$"),
        ("gloo", "bug", RankError, r"(?s)^Rank 1 failed:.*in misbehave.*KeyError: 'missing'$"),
        ("gloo", "kill", RankError, "^Rank 1 was killed by SIGKILL"),
        ("gloo", "segfault", RankError, "^Rank 1 was killed by signal 11: Segmentation fault"),
        ("gloo", "freeze", RankError, "^Rank 1 kept the others waiting"),
        ("mpi", "kill", RankError, "^Rank 1 died"),
        ("mpi", "hang", RankError, r"(?s)^Rank 1 kept the others waiting.*in dawdle"),
    ],
    indirect=["backend"],
)
def test_a_failing_process_ends_the_job(backend, how, error, message, tmp_path):
    timeout = 2 if how in ("freeze", "hang") else PATIENCE
    with pytest.raises(error, match=message):
        launch(programs.misbehave, how, tmp_path, ranks=3, backend=backend, timeout=timeout)
    assert eventually(lambda: not survivors(tmp_path))


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("user_error", UserError, r"^Mend the config\.$"),
        ("bug", RankError, r"(?s)^Rank 1 failed:.*in misbehave.*KeyError: 'missing'$"),
        ("exit", RankError, r"(?s)^Rank 1 failed:.*SystemExit"),
        ("hang", RankError, r"(?s)^Rank 1 kept the others waiting.*in dawdle"),
    ],
)
def test_a_failing_thread_ends_the_job(how, error, message):
    with pytest.raises(error, match=message):
        launch(programs.misbehave, how, ranks=3, backend="in_memory", timeout=0.5 if how == "hang" else PATIENCE)


def test_a_deadlock_is_told_from_a_hang():
    with pytest.raises(RankError, match=r"^The ranks all waited for each other"):
        launch(lambda world: world.receive(torch.zeros(1), 1 - world.rank), ranks=2, backend="in_memory", timeout=0.3)


def test_the_timeout_limits_a_wait_and_not_the_job():
    def work(world):
        for _ in range(30):
            time.sleep(0.05 * world.rank)
            world.barrier()
        return world.rank

    assert launch(work, ranks=2, backend="in_memory", timeout=1) == [0, 1]


@pytest.mark.parametrize("backend", ["gloo", "mpi"], indirect=True)
def test_signals_reach_the_ranks_of_a_launcher_without_torch(backend, tmp_path):
    with launcher(tmp_path, f"launch(defined_in_the_script, folder, 3, ranks=2, backend={backend!r})") as process:
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTERM)
        process.send_signal(signal.SIGUSR1)
        received, imported_torch = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert received == [["SIGINT", "SIGTERM", "SIGUSR1"]] * 2
    assert not imported_torch
    assert eventually(lambda: not survivors(tmp_path))


def test_threads_see_a_signal_that_came_before_they_looked():
    def look(world):
        if world.rank == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        world.barrier()
        with stop_requests() as signals:
            eventually(lambda: signals)
            return list(signals)

    before = signal.getsignal(signal.SIGUSR1)
    assert launch(look, ranks=2, backend="in_memory") == [["SIGUSR1"]] * 2
    assert signal.getsignal(signal.SIGUSR1) == before


def test_a_third_interrupt_ends_ranks_that_do_not_listen():
    def ignore(world):
        with stop_requests() as signals:
            for count in range(1, 4 * (world.rank == 0)):
                os.kill(os.getpid(), signal.SIGINT)
                eventually(lambda count=count: len(signals) == count)
        world.receive(torch.zeros(1), 1 - world.rank)

    with pytest.raises(KeyboardInterrupt):
        launch(ignore, ranks=2, backend="in_memory", timeout=PATIENCE)


@pytest.mark.parametrize("backend", ["gloo", "mpi"], indirect=True)
def test_a_killed_launcher_leaves_nothing(backend, tmp_path):
    with launcher(tmp_path, f"launch(hold_the_interpreter, folder, ranks=2, backend={backend!r})") as process:
        assert len(survivors(tmp_path)) >= 5
        (starter,) = psutil.Process(process.pid).children()
        job_folder = Path(starter.cmdline()[-1])
        assert job_folder.is_dir()
        os.killpg(process.pid, signal.SIGKILL)
    assert eventually(lambda: not survivors(tmp_path))
    assert eventually(lambda: not job_folder.exists())


def test_concurrent_jobs_stay_apart_and_log_to_the_launcher(workdir, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ortsweep"), "propagate", True)
    (workdir / "uses_openmp.py").write_text("import torch\ntorch.ones(1_000_000).sum()\n")
    monkeypatch.syspath_prepend(workdir)

    def job(term):
        return launch(programs.log_and_add, term, ranks=2, timeout=PATIENCE, preload=["uses_openmp"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, [10, 20])) == [[21, 21], [41, 41]]
    assert sorted((record.name, record.getMessage()) for record in caplog.records) == [
        ("ortsweep.terminal", f"rank {rank} adds {term}") for rank in (0, 1) for term in (10, 20)
    ]


@pytest.mark.parametrize("backend", ["mpi"], indirect=True)
def test_mpiexec_is_missing_or_fails(backend, tmp_path, monkeypatch):
    if Path(sys.executable).with_name("mpiexec").exists():
        pytest.skip("this environment has an mpiexec of its own")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="no `mpiexec` on PATH"):
        launch(programs.log_and_add, 1, ranks=2, backend=backend)
    (tmp_path / "mpiexec").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "mpiexec").chmod(0o755)
    with pytest.raises(RankError, match="could not be started"):
        launch(programs.log_and_add, 1, ranks=2, backend=backend)
