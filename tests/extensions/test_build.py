"""The build cache, from new processes as trials see it."""

import dataclasses
import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from optim.harness import HAS_COMPILER, ROOT

from ortsweep.extensions import build
from ortsweep.optim import native
from ortsweep.optim.rules import all_rules

needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C++ compiler")

# Prints the backend and a digest of the weights. Its inputs are exact, so they are the same on any processor.
TRIAL = """
import hashlib, torch
from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.rules import make_rule
weights, gradients = ((torch.arange(40001) * prime % 1009 - 500) / 512 for prime in (7, 13))
optimizer = FlatOptimizer(make_rule("lamb"), weights, gradients, [Range(0, 40001, 0)], [0.1])
before = weights.clone()
optimizer.step(0.1)
assert abs((weights - before).norm() / before.norm() - 0.1) < 1e-4
print(optimizer.backend, hashlib.sha256(repr(weights.tolist()).encode()).hexdigest())
"""


@pytest.fixture(scope="module", autouse=True)
def path_without_ninja(tmp_path_factory):
    """As when the environment has not been activated, and the system has no ninja of its own."""
    folders = []
    for folder in map(Path, os.get_exec_path()):
        folders.append(tmp_path_factory.mktemp("bin") if (folder / "ninja").exists() else folder)
        if folders[-1] != folder:
            for program in set(folder.iterdir()) - {folder / "ninja"}:
                (folders[-1] / program.name).symlink_to(program.absolute())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join(map(str, folders)))
        yield


def start(script=TRIAL, **variables):
    variables = {"PYTHONPATH": ROOT / "src"} | variables
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, start_new_session=True, **pipes)


def finish(process):
    """The words of the last line printed, and the standard error."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.splitlines()[-1].split(), errors


def write_compiler(folder, first):
    """A compiler that runs a line of shell before the real one."""
    compiler = folder / "g++"
    compiler.write_text(f'#!/bin/sh\n{first}\nexec {os.environ.get("CXX", "c++")} "$@"\n')
    compiler.chmod(0o755)
    return compiler


@needs_compiler
@pytest.mark.slow
def test_after_a_killed_build_and_damage_concurrent_trials_build_once_and_later_ones_need_no_tools(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "a cache"))
    library, compiling = native.cpu_library().path, tmp_path / "compiling"
    # ninja puts the compiler in a process group of its own, which the kill misses, so this one ends by itself.
    stall = f'touch "{compiling}"; while kill -0 $VICTIM && [ -e "{compiling}" ]; do sleep 0.1; done; exit 1'
    compiler = write_compiler(tmp_path, f'case "$*" in *.cpp*) {stall};; esac')
    victim = start("import os; os.environ['VICTIM'] = str(os.getpid())" + TRIAL, CXX=compiler)
    while not compiling.exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    compiling.unlink()
    victim.communicate()
    assert list(library.parent.glob("attempt-*"))
    assert not library.exists()

    library.write_text("not a library")
    calls = tmp_path / "calls"
    compiler = write_compiler(tmp_path, f'echo "$@" >> "{calls}"')
    processes = [start(CXX=compiler) for _ in range(3)]
    results = [finish(process)[0] for process in processes]
    assert [backend for backend, _ in results] == ["native"] * 3
    assert calls.read_text().count("csrc/cpu.cpp") == 1
    assert "-MMD" in calls.read_text()  # ninja ran, though it is not on PATH
    assert not list(library.parent.glob("attempt-*"))
    assert library.stat().st_size > 10_000

    script = TRIAL + "import sys; assert 'torch.utils.cpp_extension' not in sys.modules"
    assert finish(start(script, CXX="missing-compiler"))[0] == results[0]


@needs_compiler
@pytest.mark.slow
def test_a_build_without_vector_instructions_gives_the_same_bits(tmp_path):
    plain, _ = finish(start(ORTSWEEP_CACHE_DIR=tmp_path, ATEN_CPU_CAPABILITY="default"))
    assert plain[0] == "native"
    assert plain == finish(start())[0]


def test_without_a_compiler_it_falls_back_and_says_so(tmp_path):
    (backend, _), errors = finish(start(ORTSWEEP_CACHE_DIR=tmp_path, CXX="missing-compiler"))
    assert backend == "torch"
    assert "uses plain torch" in errors
    assert "'missing-compiler' was not found" in errors


@needs_compiler
def test_without_ninja_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ninja", None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_, **__: str(tmp_path))
    with pytest.raises(build.BuildError, match="pip install ninja"):
        build.load(native.cpu_library())


@needs_compiler
def test_a_failed_build_falls_back_names_its_log_and_is_tried_again_by_a_later_trial(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    (log := native.cpu_library().path.with_name("build.log")).parent.mkdir(parents=True)
    log.write_text("an earlier failure")
    time.sleep(0.05)  # a process's start is known to 10 ms
    compiler = write_compiler(tmp_path, 'case "$*" in *.cpp*) echo "no such header" >&2; exit 1;; esac')
    (backend, _), errors = finish(start(CXX=compiler))
    assert backend == "torch"
    assert str(log) in errors
    assert "no such header" in log.read_text()


@needs_compiler
def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(build.BuildError, match="ORTSWEEP_CACHE_DIR must name a folder"):
        build.load(native.cpu_library())


def test_the_key_follows_source_torch_and_processor_but_not_the_checkout(tmp_path, monkeypatch):
    paths = [native.cpu_library().path]
    monkeypatch.setattr(native, "SOURCE_DIR", shutil.copytree(native.SOURCE_DIR, tmp_path / "csrc"))
    assert native.cpu_library().path == paths[0]
    with (native.SOURCE_DIR / "rules.h").open("a") as header:
        header.write("\n")
    paths.append(native.cpu_library().path)
    monkeypatch.setattr(torch, "__version__", "0.0.1")
    paths.append(native.cpu_library().path)
    other = "AVX512" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "AVX2"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: other)
    paths.append(native.cpu_library().path)
    paths.append(dataclasses.replace(native.cpu_library(), target="9.0").path)
    assert len(set(paths)) == 5


def test_the_package_and_the_reference_need_only_torch():
    blocked = ["numpy", "onnx", "onnxruntime", "snakemake", "pydantic", "yaml"]
    modules = [f"ortsweep.optim.{path.stem}" for path in native.SOURCE_DIR.parent.glob("[a-z]*.py")]
    modules += [f"ortsweep.optim.rules.{name}" for name in all_rules()]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import support.reference, {', '.join(modules)}"
    script += TRIAL + "print(*ortsweep.optim.__all__)"
    assert finish(start(script, PYTHONPATH=os.pathsep.join(str(ROOT / part) for part in ("src", "tests"))))[0] == [
        "Lamb"
    ]


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (source := tmp_path / "empty.cpp").write_text("int nothing;\n")
    return build.Library(tmp_path.name, (source,))


@needs_compiler
@pytest.mark.parametrize("flock", [no_flock, lambda *_: None], ids=["no locks", "locks of each node"])
def test_a_node_leaves_alone_what_another_is_building_and_has_built(tiny, monkeypatch, flock):
    monkeypatch.setattr("fcntl.flock", flock)
    (of_last_week := tiny.path.with_name("attempt-1")).mkdir(parents=True)
    os.utime(of_last_week, (time.time() - 7 * 86400,) * 2)
    compile_, of_the_other = build._compile, []

    def while_another_node_builds(library, folder):
        monkeypatch.setattr(build, "_compile", compile_)
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        # No process here has the id of the first node's builder.
        hidden = folder.rename(str(folder).replace(f"-{os.getpid()}-", "-99999999-"))
        build.load(library)
        of_the_other.append(library.path.stat().st_ino)
        return Path(shutil.copy(library.path, hidden.rename(folder)))

    monkeypatch.setattr(build, "_compile", while_another_node_builds)
    build.load(tiny)
    assert ([tiny.path.stat().st_ino], list(tiny.path.parent.glob("attempt-*"))) == (of_the_other, [])


@needs_compiler
@pytest.mark.parametrize("cache_has_locks", [True, False])
def test_the_ranks_of_a_trial_fail_to_build_only_once(tiny, monkeypatch, cache_has_locks):
    flock, builds = fcntl.flock, []

    def failing(*_):
        builds.append(time.sleep(0.1))
        raise RuntimeError("no such header")

    def only_elsewhere(file, operation):
        (no_flock if Path(file.name).parent == tiny.path.parent else flock)(file, operation)

    monkeypatch.setattr("fcntl.flock", flock if cache_has_locks else only_elsewhere)
    monkeypatch.setattr(build, "_compile", failing)
    with ThreadPoolExecutor(4) as pool:
        ranks = [pool.submit(build.load, tiny) for _ in range(4)]
    assert ({"build.log" in str(rank.exception()) for rank in ranks}, len(builds)) == ({True}, 1)
