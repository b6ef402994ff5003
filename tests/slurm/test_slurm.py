"""`snakemake --profile slurm` on the private cluster of slurm/test-cluster."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from ortsweep.cli.init import init
from ortsweep.jobs.train import train
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.project import final_weights, metrics, record, same_bits, table
from support.sweeps import RATE, results_of, swept
from support.workflow import ROOT, SNAKEMAKE, jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))) or os.geteuid() != 0,
        reason="needs root, and Debian's slurm-wlm, munge and iproute2",
    ),
]

CLUSTER = ROOT / "slurm/test-cluster"
PROFILE = [SNAKEMAKE, "--profile", "slurm", "--slurm-init-seconds-before-status-checks", "1"]
PROFILE += ["--seconds-between-status-checks", "1", "--latency-wait", "5"]
SITE = {"cpus_per_node": 2, "gpus_per_node": 2, "time_limit": "0:30:00", "setup": ["export FROM_SETUP=${HOME}/yes"]}
SITE["setup"].append("export PYTHONPATH=$PWD/stand_in")
# The cluster's GPUs are placeholders. A process that does not learn of them trains on the CPU.
# While the file `slow` exists, an update takes long without taking the processor: the trainer times each.
STAND_IN = """
import os, time
if "SLURM_STEP_ID" in os.environ and os.path.exists("slow"):
    time.perf_counter = lambda: time.sleep(0.03 * os.path.exists("slow")) or time.monotonic()
for name in ("ORTSWEEP_HAS_GPUS", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
    os.environ.pop(name, None)
"""
GPT = {
    "model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 8, "layers": 1, "heads": 2, "dropout": 0.1}},
    "train_data_dir": "train",
    "test_data_dir": "test",
    "global_batch_size": 4,
    "training_optimizer_name": "Lamb",
}
BACKENDS = """
import os, time
from ortsweep.parallel import join

def hungry(seat):
    global ballast
    ballast = bytearray(b"x") * (800 << 20) if "SLURM_JOB_ID" in os.environ else None
    time.sleep(2.5 * bool(ballast))
    return join("gloo", seat)

def broken(seat):
    backend = join("gloo", seat)
    if seat.rank == 1:
        raise RuntimeError("no network at " + os.environ["FROM_SETUP"])
    return backend
"""
JOBS_THAT_WAIT = f"""
import sys
sys.path.insert(0, "{ROOT}/src")
LIBRARY = Path(sys.path[0])
include: "{ROOT}/rules/slurm.smk"

rule waits:
    output: touch("{{partition}}.{{minutes}}")
    resources: slurm_partition=lambda wildcards: wildcards.partition, runtime=lambda wildcards: int(wildcards.minutes)
    shell: "srun sh -c 'echo $SLURM_JOB_ID >> {{output}}.starts; until [ -e go ]; do sleep 0.1; done'"
"""
BEFORE_SLURMS_COMMANDS = {
    "squeue": "[ ! -e outage ] && exec setpriv --reuid=65534",  # no partition is hidden from root
    "sbatch": "rm hiccup 2> /dev/null && echo Unable to contact slurm controller >&2 && exit 1; exec",
}


@pytest.fixture
def cluster(workdir, monkeypatch, request):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        Path(parent).chmod(0o755)
        monkeypatch.setenv("ORTSWEEP_TEST_CLUSTER", f"{parent}/cluster")
        subprocess.run([CLUSTER, "start", *getattr(request, "param", [])], check=True)
        init(workdir)
        Path("slurm/site.yaml").write_text(yaml.safe_dump(SITE))
        Path("stand_in").mkdir()
        Path("stand_in/sitecustomize.py").write_text(STAND_IN)
        project.write_data(project.tokens)
        yield
        subprocess.run([CLUSTER, "stop"], check=True)


def inside(*command, succeeds=True):
    done = subprocess.run(
        [CLUSTER, "exec", "timeout", "-s", "INT", "-k", "5", "420", *command], capture_output=True, text=True
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def prepared(config):
    """The trials, with their artifacts, and beside each the same trial as it trains on this machine."""
    Path("config.yaml").write_text(yaml.safe_dump(config))
    trials = list(plan_sweep(config).trials.values())
    for trial in {trial.inputs.artifacts: trial for trial in trials}.values():
        project.build(trial)
    shutil.copytree("results", "local")
    return trials


def assert_as_locally(trial):
    local = trial.moved(Path("local"))
    train(local)
    assert same_bits(final_weights(trial), final_weights(local))
    np.testing.assert_array_equal(metrics(trial, "loss"), metrics(local, "loss"))  # NaN where no label counts


def job_record(identifier):
    return dict(re.findall(r"(\S+?)=(\S*)", inside("scontrol", "show", "job", identifier)))


@pytest.mark.parametrize("cluster", [["--separate"]], indirect=True)
def test_a_sweep_with_every_geometry_and_two_kinds_of_failure(cluster):
    Path("backends.py").write_text(BACKENDS)
    layouts = [{}, {"data_parallel_size": 2}, {"data_parallel_size": 2, "horizontal_parallel_size": 2}]
    own = [
        layouts[1] | {"device": "cpu", "sharding.communication_backend": f"backends.py:{x}"}
        for x in ("hungry", "broken")
    ]
    *healthy, hungry, broken = prepared(GPT | {"num_updates": 10, "sweep": {"trials": layouts + own}})
    shutil.rmtree(healthy[-1].inputs.artifacts)
    inside(*PROFILE, "--retries", "1", succeeds=False)

    for trial, (nodes, tasks, gpus) in zip(healthy, [(1, 1, 1), (1, 2, 2), (2, 4, 2)], strict=True):
        (identifier,) = record(trial, "provenance.json")["slurm_jobs"]
        job = job_record(identifier)
        assert [job[key] for key in ("NumNodes", "NumTasks", "CPUs/Task")] == [str(nodes), str(tasks), "1"]
        assert re.fullmatch(f"gres[:/]gpu:{gpus}", job["TresPerNode"])
        assert (job["TimeLimit"], len(record(trial, "perf.json")["ranks"])) == ("00:30:00", tasks)
        assert_as_locally(trial)
    # Only the model that is spread over ranks is evaluated by them all.
    logs = [Path(f"results/logs/evaluate/{trial.name}.log").read_text() for trial in healthy]
    assert [re.findall(r"--ntasks=(\d+)", log) for log in logs] == [[], [], ["4"]]
    losses = [record(trial, "evaluation.json")["test_loss"] for trial in healthy]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)
    preflight = json.loads(Path("results/preflight.json").read_text())
    machines = preflight["machines"]
    assert 0 < preflight["link"]["latency"] < 1 < preflight["link"]["bandwidth"]
    assert [(each["host"], each["optimizer_ops"]) for each in machines] == [("node1", "native"), ("node2", "native")]

    first, second = attempts_of(hungry.paths)
    assert first.ran_out_of_memory()
    assert (second.outcome, second.memory_mb) == ("finished", 2 * first.memory_mb)
    assert "TresPerNode" not in job_record(second.slurm_job)

    assert [each.outcome for each in attempts_of(broken.paths)] == ["failed", "failed"]
    *completed, failed = table("results/summary.csv")
    assert ([row["status"] for row in completed], failed["status"]) == (4 * ["completed"], "failed")
    assert f"RuntimeError: no network at {Path.home()}/yes" in failed["reason"]
    assert "in broken" in Path(failed["log"]).read_text()
    assert "no network at" in Path("results/report.html").read_text()
    assert jobs(inside(*PROFILE, "--dry-run")) == ["evaluate", "prune", "report", "summary", "train"]


def test_a_job_that_cannot_use_its_gpus_fails(cluster):
    shutil.rmtree("stand_in")
    (trial,) = prepared(GPT | {"num_updates": 10})
    inside(*PROFILE, "--retries", "0", succeeds=False)
    assert "This job was given GPUs, but torch" in Path("results/logs/preflight.log").read_text()
    assert attempts_of(trial.paths) == []


def test_a_local_run_within_an_allocation_keeps_to_it(cluster):
    output = inside("salloc", "--mem=3000", "--cpus-per-task=1", SNAKEMAKE, "--cores", "all", "shards")
    assert "Provided cores: 1 " in output
    assert re.search(r"Provided resources: .*predicted_mb\W+3000\b", output)


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline, Path("snakemake.log").read_text()
        time.sleep(0.05)
    return found


def has_begun(trial):
    return (trial.folder / "metrics.csv").exists() and (trial.folder / "metrics.csv").read_text().count("\n") > 20


def in_the_background(*command):
    """The file `pid` has its id within the cluster."""
    with Path("snakemake.log").open("w") as log:
        start = ["sh", "-c", 'echo $$ > pid; exec env --default-signal=INT "$@"', "-", *command]
        return subprocess.Popen([CLUSTER, "exec", *start], stdout=log, stderr=log)


def preempt(*options):
    inside("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", *options, "--wrap", "true")


def test_snakemake_sees_each_end_of_a_job_and_spends_no_retry_on_preemption(cluster):
    Path("Snakefile").write_text(JOBS_THAT_WAIT)
    for name, start in BEFORE_SLURMS_COMMANDS.items():
        Path("stand_in", name).write_text(f'#!/bin/sh\n{start} {shutil.which(name)} "$@"\n')
        Path("stand_in", name).chmod(0o755)
    # As from within an allocation, and with a profile that prefers sacct.
    variables = [f"PATH={Path('stand_in').resolve()}:{os.environ['PATH']}", "SLURM_JOB_ID=99", "SLURM_NTASKS=99"]
    command = [*variables, *PROFILE, "--retries", "0", "--slurm-status-command", "sacct", "--"]
    running = in_the_background(*command, "grace.9", "spot.9", "spot.99", "main.9")

    def starts(name):
        return Path(f"{name}.starts").read_text().split() if Path(f"{name}.starts").exists() else []

    inside("scancel", wait_for(lambda: starts("main.9"))[0])
    for count in (1, 2, 3):
        wait_for(lambda count=count: len(starts("grace.9")) == len(starts("spot.9")) == count)
        if count < 3:
            Path("hiccup").touch()
            preempt()
    Path("outage").touch()
    wait_for(lambda: "Waiting for SLURM to answer" in Path("snakemake.log").read_text())
    Path("outage").rename("go")
    assert running.wait(120) == 1

    assert sorted(path.name for path in Path().glob("*.9")) == ["grace.9", "spot.9"]
    assert [len(set(starts(name))) for name in ("grace.9", "spot.9", "main.9", "spot.99")] == [1, 3, 1, 0]
    said = Path("snakemake.log").read_text()
    assert all(words in said for words in ("is CANCELLED", "(PartitionTimeLimit)", "takes no jobs"))

    Path("go").unlink()
    running = in_the_background(*command, "main.8")
    wait_for(lambda: starts("main.8"))
    inside("kill", "-INT", Path("pid").read_text().strip())
    assert running.wait(60) == 1
    assert inside("squeue", "--noheader", "--states=PENDING,RUNNING") == ""


def test_preemption_a_time_limit_and_a_lost_snakemake(cluster):
    config = GPT | {
        "num_updates": 500,
        "data_parallel_size": 2,
        "sweep": {"grid": {"lr_params.initial_lr": [0.01, 0.02]}},
    }
    trials = prepared(config)
    # No retries: both must go on by being requeued.
    command = [*PROFILE, "--retries", "0", "--set-resources", "train:nodes=2", "--"]
    command += [trial.folder / "training.json" for trial in trials]
    Path("slow").touch()
    first = in_the_background(*command)
    signalled = wait_for(lambda: next(filter(has_begun, trials), None))
    inside("scancel", "--signal=USR1", attempts_of(signalled.paths)[0].slurm_job)
    (preempted,) = (trial for trial in trials if trial is not signalled)
    wait_for(lambda: has_begun(preempted))
    preempt()
    wait_for(lambda: all(attempts_of(trial.paths)[0].outcome for trial in trials))

    inside("kill", "-KILL", Path("pid").read_text().strip())
    first.wait()
    inside(*PROFILE, "--unlock")
    second = in_the_background(*command)
    wait_for(lambda: Path("snakemake.log").read_text().count("has been submitted") >= 2)
    Path("slow").unlink()
    status, output = second.wait(300), Path("snakemake.log").read_text()
    assert status == 0, output

    for trial, signal in [(signalled, "SIGUSR1"), (preempted, "SIGTERM")]:
        stopped, continued, of_second_snakemake = attempts_of(trial.paths)
        assert f"stopped on {signal} after update" in stopped.reason
        assert (continued.slurm_job, continued.outcome) == (stopped.slurm_job, "finished")
        assert f"--dependency=afterany:{stopped.slurm_job}" in output
        assert "resuming after update" in continued.file(trial.paths, ".log").read_text()
        assert "so its result stands" in of_second_snakemake.file(trial.paths, ".log").read_text()
        earlier, later = map(job_record, (continued.slurm_job, of_second_snakemake.slurm_job))
        assert (earlier["NumNodes"], earlier["EndTime"] <= later["StartTime"]) == ("2", True)
        assert_as_locally(trial)


def test_trials_share_a_job_and_a_gpu_through_a_time_limit_a_grace_time_and_a_failure(cluster):
    site = {"gpu_type": "a100-80gb", "trials_per_gpu": 2, "sbatch_options": "-C 'ib|fast' --reservation=ours --nice=7"}
    Path("slurm").rename("elsewhere")
    Path("elsewhere/site.yaml").write_text(yaml.safe_dump(SITE | site | {"partition": "grace"}))
    reservation = ["ReservationName=ours", "StartTime=now", "Duration=60", "Users=root", "Nodes=ALL"]
    inside("scontrol", "create", "reservation", *reservation)
    grid = {"num_updates": [5, 6, 7, 500, 501]}
    broken, *short, first, second = prepared(GPT | {"sweep": {"grid": grid}})
    broken.folder.mkdir(parents=True, exist_ok=True)
    broken.paths.checkpoints.write_text("in the way of a folder")
    command = [each if each != "slurm" else Path("elsewhere").resolve() for each in PROFILE]
    Path("slow").touch()
    running = in_the_background(*command, "--retries", "0")
    wait_for(lambda: running.poll() is not None or (has_begun(first) and has_begun(second)))
    inside("scancel", "--signal=USR1", shared := attempts_of(first.paths)[0].slurm_job)
    wait_for(lambda: all(len(attempts_of(trial.paths)) == 2 for trial in (first, second)))
    preempt("--reservation=ours")
    wait_for(lambda: all(attempts_of(trial.paths)[1].outcome for trial in (first, second)))
    Path("slow").unlink()
    assert running.wait(300) == 1

    job = job_record(shared)
    assert re.fullmatch("gres[:/]gpu:a100-80gb:1", job["TresPerNode"])
    assert [job[key] for key in ("Features", "Reservation", "Nice", "Restarts")] == ["ib|fast", "ours", "7", "2"]
    for trial in [*short, first, second]:
        outcomes = ["finished"] if trial in short else ["stopped", "stopped", "finished"]
        assert [(each.slurm_job, each.outcome) for each in attempts_of(trial.paths)] == [(shared, x) for x in outcomes]
    assert [each.slurm_job == shared for each in attempts_of(broken.paths)] == [True, False]
    assert [row["status"] for row in table("results/summary.csv")] == 4 * ["completed"] + ["failed"]
    assert [rule for rule in jobs(Path("snakemake.log").read_text()) if "train" in rule or rule == "evaluate"] == [
        "train",
        "train_together",
    ]
    assert_as_locally(short[0])
    assert_as_locally(first)


def test_one_job_stays_warm_over_the_rounds_and_stops_of_a_search(cluster):
    sample = {"method": "tpe", "count": 8, "round_size": 2, "space": {RATE: {"log_uniform": [1e-3, 1e-1]}}}
    config = GPT | {"num_updates": 8, "sweep": {"sample": sample, "halving": {"stops": [0.25, 0.5], "keep": 0.5}}}
    Path("slurm/site.yaml").write_text(yaml.safe_dump(SITE | {"gpus_per_node": 0}))
    prepared(config)
    output = inside(*PROFILE, "--retries", "0")
    assert [rule for rule in jobs(output) if "train" in rule or rule == "evaluate"] == ["train_together"]
    trials = plan_sweep(config).trials.values()
    assert len({tuple(attempt.process) for trial in trials for attempt in attempts_of(trial.paths)}) == 1

    expected = results_of(swept({"output_dir": "local"}, config))
    assert [(row["trial"], row["status"]) for row in table("results/summary.csv")] == [
        (x.name, x.status) for x in expected
    ]
    winner = expected[0].trial
    assert len(expected) == 8 and same_bits(final_weights(winner.moved(Path("results"))), final_weights(winner))
    assert jobs(inside(*PROFILE)) == []
