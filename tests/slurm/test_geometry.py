import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from ortsweep.errors import OutOfMemory, UserError
from ortsweep.jobs.attempts import next_attempt
from ortsweep.memory.jobs import compilation_bytes, export_bytes
from ortsweep.slurm import geometry
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.geometry import Geometry, geometry_of
from ortsweep.slurm.site import Site, read_site
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.footprints import program_of, write_program
from support.layouts import layout

GPUS = Site(cpus_per_node=32, memory_mb_per_node=200_000, gpus_per_node=4, partition="gpu")
GPUS = GPUS.model_copy(update={"cpu_partition": "cpu", "cpus_per_cpu_node": 4, "memory_mb_per_cpu_node": 50_000})
CPUS = Site(cpus_per_node=16, memory_mb_per_node=32_000)
KNOWN = "cpus_per_node: 4\nmemory_mb_per_node: 9000\n"


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def trial_with(weights=0, per_sample=0, **sizes):
    trial = project.trial_of(layout(backend="gloo", **sizes) | {"training_optimizer_name": "Adam"})
    return write_program(trial, program_of(weights, sizes.get("pp", 1), sizes.get("tp", 1), per_sample))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, (1, 1)),
        ({"dp": 3}, (1, 3)),
        ({"dp": 6}, (2, 3)),
        ({"dp": 3, "tp": 2}, (3, 2)),
        ({"tp": 4, "pp": 4}, (4, 4)),
    ],
)
def test_nodes_are_filled_evenly_and_never_split_a_block(sizes, expected):
    found = geometry_of(GPUS, trial_with(**sizes))
    assert found == Geometry(*expected, 8, expected[1], found.memory_mb)


def test_threads_memory_and_nodes_follow_the_models_size():
    small, large = (geometry_of(CPUS, trial_with(weights, dp=4)) for weights in (10**5, 10**8))
    assert (small.nodes, small.cpus_per_task, large.nodes, large.cpus_per_task) == (1, 1, 1, 4)
    assert 4 * 16e8 < (large.memory_mb - small.memory_mb) * 2**20 < 4 * 16e8 * 1.6
    assert geometry_of(CPUS, trial_with(10**8, dp=4, zero=2)).memory_mb < 0.7 * large.memory_mb
    assert geometry_of(CPUS, trial_with(5 * 10**8, dp=4)).nodes == 2


def test_activations_are_asked_for_unless_they_lie_on_a_gpu():
    def more_mb(site):
        small, large = (geometry_of(site, trial_with(per_sample=each)).memory_mb for each in (0, 2**30))
        return large - small

    assert 8 * 1024 < more_mb(CPUS) < 1.5 * 8 * 1024
    assert more_mb(GPUS) == 0


def test_the_jobs_around_training_have_room_for_a_large_model():
    site, weights = Site(cpus_per_node=8, memory_mb_per_node=500_000), 7 * 10**9
    Path("llama").mkdir()
    Path("llama/config.json").write_text('{"dtype": "bfloat16"}')
    for name, size in [("llama/pytorch_model.bin", 2 * weights), ("m.onnx", 10**6), ("m.onnx.data", 4 * weights)]:
        with Path(name).open("wb") as sparse:
            sparse.truncate(size)
    pretrained = project.trial_of({"model": None, "model.huggingface": "./llama", "model.task": "causal_lm"}).settings
    of_files = export_bytes(pretrained), compilation_bytes(Path("m.onnx"))
    requests = [geometry.for_preparation(site, each, 1) for each in of_files]
    requests += [function(site, trial_with(weights), 1) for function in (geometry.for_evaluation, geometry.for_guard)]
    in_models = [each["mem_mb"] * 2**20 / (4 * weights) for each in requests]
    assert all(least < size < 2 * least for least, size in zip([1.5, 1, 1, 2], in_models, strict=True))
    Path("llama/pytorch_model.bin").rename("llama/model.safetensors")
    assert export_bytes(pretrained) < 2 * weights


def test_a_trial_without_gpus_fits_the_other_partition():
    trial = project.trial_of(layout(dp=8, backend="gloo") | {"device": "cpu", "is_perf_test": True})
    assert geometry_of(GPUS, trial) == Geometry(2, 4, 1, 0, 50_000)


def test_the_sites_keys_reach_the_resources():
    site = GPUS.model_copy(
        update={"gpu_type": "a100", "account": "lab", "sbatch_options": "--nice", "seconds_to_save": 77}
    )
    trial = trial_with(dp=8)
    found = geometry.for_training(site, trial, geometry_of(site, trial), ["12", "13"])
    assert found.items() >= {"gres": "gpu:a100:4", "slurm_account": "lab", "slurm_partition": "gpu", "tasks": 8}.items()
    assert {"--signal=USR1@77", "--nice", "--dependency=afterany:12:13"} <= set(found["slurm_extra"].split())
    first, second = (geometry.for_preparation(site, 100, attempt) for attempt in (1, 2))
    assert (first["slurm_partition"], first["gres"], second["mem_mb"]) == ("cpu", None, 2 * first["mem_mb"])


@pytest.mark.parametrize(
    ("site", "settings", "nodes", "expected"),
    [
        (GPUS, layout(tp=8, backend="gloo"), None, "needs that many GPUs on one node"),
        (GPUS, layout(dp=2, tp=2, backend="gloo"), 4, "It can over 1, 2"),
        (CPUS, {"device": "cuda"}, None, "Set `gpus_per_node`"),
        (CPUS, layout(dp=2), None, "Choose gloo"),
    ],
)
def test_what_the_site_cannot_run(site, settings, nodes, expected):
    with pytest.raises(UserError, match=expected):
        geometry_of(site, project.trial_of(settings), nodes)


def test_a_sweep_skips_layouts_that_no_node_can_hold():
    config = project.MLP | {"global_batch_size": 64, "sweep": {"layouts": [8]}}
    (skipped,) = plan_sweep(config, check=lambda trial: geometry_of(GPUS, trial)).skipped
    assert skipped.point["horizontal_parallel_size"] == 8


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("12:00:00", 720), ("2-12", 3600), ("4h", 240), ("10:30", 11)]
)
def test_time_limits(text, minutes):
    Path("site.yaml").write_text(f"{KNOWN}time_limit: {text}")
    assert read_site(Path("site.yaml")).time_limit == minutes


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpu_per_node: 2", "Did you mean 'gpus_per_node'"),
        ("time_limit: soon", "such as 4h"),
        ("time_limit: 2", "no time"),
    ],
)
def test_a_mistake_in_the_site(line, expected):
    Path("site.yaml").write_text(KNOWN + line)
    with pytest.raises(UserError, match=f"^site.yaml: .*{expected}"):
        read_site(Path("site.yaml"))


def test_memory_doubles_after_each_time_that_it_ran_out():
    trial = trial_with()
    for memory_mb, expected in [(3000, 6000), (6000, 12000), (20_000, 32_000)]:
        with pytest.raises(OutOfMemory), next_attempt(trial.paths, SlurmJob("1", 1, 1, 1, memory_mb, None)):
            raise OutOfMemory("full")
        assert geometry_of(CPUS, trial).memory_mb == expected
    logs = [each.file(trial.paths, ".log").read_text() for each in attempts_of(trial.paths)]
    assert [log.count("ERROR full") for log in logs] == [1, 1, 1]


def test_a_second_attempt_waits_until_the_first_has_died(caplog):
    (trial := project.trial_of()).freeze()
    holding = (
        "import sys; from ortsweep.jobs.attempts import next_attempt; from ortsweep.sweep.trial import Trial\n"
        "with next_attempt(Trial.load(sys.argv[1]).paths): print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", holding, trial.paths.config], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()

        def kill_once_awaited():
            while "waiting for process" not in caplog.text and first.poll() is None:
                time.sleep(0.01)
            first.kill()

        threading.Thread(target=kill_once_awaited, daemon=True).start()
        with next_attempt(trial.paths):
            assert first.poll() is not None
    assert [each.outcome for each in attempts_of(trial.paths)] == [None, "finished"]
