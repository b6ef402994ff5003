"""`make test-gpu`: all checks and the short benchmarks for one GPU, without a network. It goes on after a failure."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SECONDS_FOR_A_STEP = 900  # after which it is taken to hang


class Outcome(NamedTuple):
    title: str
    has_passed: bool
    seconds: float
    output: str


def run(title, *arguments):
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        command = ["timeout", "-s", "INT", "-k", "5", str(SECONDS_FOR_A_STEP), sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, stdout=log, stderr=log)
        log.seek(0)
        outcome = Outcome(title, done.returncode == 0, time.monotonic() - start, log.read().strip())
    print(f"{title}: {'passed' if outcome.has_passed else 'FAILED'} in {outcome.seconds:.0f} s", flush=True)
    return outcome


def steps(scratch):
    """Groups of steps. Those of a group run side by side, so each benchmark has a group of its own."""
    workers = max(len(os.sched_getaffinity(0)) // 4, 1)
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    optimizer = ["tests/optim", "-k", "cuda and not (spills or 16_bytes)"]
    of_runtime = "attention_kernels", "fake_cuda", "scaled_products", "translations", "triton_attention"
    of_operators = [f"tests/runtime/test_{name}.py" for name in of_runtime]
    of_operators += [f"tests/compiler/test_{name}.py" for name in ("fused_attention", "other_fusions", "operators")]
    demo = ["-m", "snakemake", "-s", ROOT / "Snakefile", "-d", scratch / "demo", "--cores", 2 * workers]
    demo += ["--quiet", "rules", "progress"]
    benchmark = ["benchmarks/gpu.py", "--jobs", "gpt2", "bert", "--keep", scratch]
    return [
        [
            ("The optimizer's kernels", *pytest, *optimizer),
            ("The operators", *pytest, "-n", 2, *of_operators),
            ("Training beside the CPU, and resuming", *pytest, "-n", 2 * workers, "tests/gpu/test_training.py"),
            ("The demo's sweep", *demo, "--keep-going", "--config", "device=cuda"),
            ("The benchmark's artifacts", *benchmark, "--only-prepare", "--threads", 2 * workers),
        ],
        [
            ("Every layout over NCCL", *pytest, "tests/gpu/test_layouts.py"),
            ("Each task, LoRA, ZeRO-3 and recomputation through Snakemake", *pytest, "tests/gpu/test_workflow.py"),
            ("Trials side by side in a worker", *pytest, "tests/workers/test_pool.py"),
        ],
        [("The optimizer's speed", "benchmarks/optimizer.py", "--device", "cuda")],
        [("The speed of whole updates", *benchmark)],
    ]


def section(outcome):
    verdict = "Passed" if outcome.has_passed else "FAILED"
    return f"## {outcome.title}\n\n{verdict} in {outcome.seconds:.0f} s.\n\n```\n{outcome.output}\n```\n"


def run_all(groups, results):
    """Returns whether all passed. The file is complete after each group."""
    outcomes = []
    results.parent.mkdir(parents=True, exist_ok=True)
    for group in groups:
        with ThreadPoolExecutor(len(group)) as pool:
            outcomes += pool.map(lambda step: run(*step), group)
        results.write_text("\n".join(["# ortsweep on a GPU\n", *map(section, outcomes)]))
    print(f"The results are in {results}.")
    return all(each.has_passed for each in outcomes)


if __name__ == "__main__":
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} in {sys.executable} sees no GPU. Name another Python in CUDA_PYTHON.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run_all(steps(Path(folder)), Path(sys.argv[1])))
