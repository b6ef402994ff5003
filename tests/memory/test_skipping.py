"""Which trials are skipped for their memory, and what they are told."""

import dataclasses
import re
from pathlib import Path

import pytest
import yaml

from ortsweep.memory.capacity import Capacity
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import GB
from ortsweep.memory.remedies import memory_obstacle
from ortsweep.slurm.site import Site
from ortsweep.sweep.plan import Plan
from support import project, sweeps
from support.footprints import program_of
from support.forked import run
from support.layouts import layout

LAPTOP = Capacity(16 * GB, 16 * GB, has_gpus=False)
NODES = Site(cpus_per_node=16, memory_mb_per_node=16 * 1024).capacity
GPUS = Site(cpus_per_node=16, memory_mb_per_node=500_000, gpus_per_node=8, memory_gb_per_gpu=16).capacity
ADAM = {"training_optimizer_name": "Adam", "global_batch_size": 32}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def obstacle(settings, capacity, weights=0, **sizes):
    settings = project.trial_of(ADAM | settings).settings
    return memory_obstacle(settings, Footprint.of(program_of(weights, **sizes)), capacity)


def test_an_automatic_context_is_named_as_a_way_to_fit():
    Path("a.txt").touch()
    texts = dict.fromkeys(["model", "train_data_dir", "test_data_dir"]) | {"data.train": "a.txt"}
    texts |= {"model.huggingface": "a/b", "model.task": "causal_lm"}
    assert "`data.context`" in obstacle(texts, LAPTOP, per_sample=30 * GB)
    assert "`data.context`" not in obstacle(texts | {"data.context": 8}, LAPTOP, per_sample=30 * GB)


def advice_in(reason):
    remedies = reason.partition("It would fit with")[2].split(", or with")
    return [yaml.safe_load("\n".join(re.findall("`(.*?)`", each))) for each in remedies]


@pytest.mark.parametrize(
    ("settings", "capacity", "sizes", "words", "first"),
    [
        ({}, LAPTOP, {"per_sample": 3 * GB}, "24.3 GB of memory, and this machine has 16.0 GB", {"batch_size": 4}),
        ({}, LAPTOP, {"per_sample": 30 * GB}, "240.3 GB", {"batch_size": 4, "recompute_activations": True}),
        (layout(dp=4), LAPTOP, {"weights": 350_000_000}, "21.9 GB", {"deepspeed_zero.stage": 1}),
        ({}, NODES, {"weights": 15 * 10**8}, "on one node", {"deepspeed_zero.stage": 1, "data_parallel_size": 4}),
        ({}, GPUS, {"per_sample": 3 * GB}, "25.0 GB on a GPU, and the site's have 16.0 GB", {"batch_size": 4}),
        (
            {"gpu_mem_limit_in_gb": 4},
            GPUS,
            {"per_sample": GB},
            "`gpu_mem_limit_in_gb` allows 4.0 GB",
            {"batch_size": 4},
        ),
    ],
)
def test_each_remedy_makes_the_trial_fit(settings, capacity, sizes, words, first):
    reason = obstacle(settings, capacity, **sizes)
    assert words in reason
    assert advice_in(reason)[0].items() >= first.items()
    for changes in advice_in(reason):
        changed = project.trial_of(ADAM | settings | changes).settings
        assert capacity.holds(changed, Footprint.of(program_of(**{"weights": 0} | sizes)))


def test_no_remedy_is_given_that_would_not_help():
    assert "No batch size, recomputation or ZeRO stage would" in obstacle({}, LAPTOP, 2 * 10**9)
    assert "No batch size" in obstacle(layout(dp=4, auto_sync_gradients=False), LAPTOP, 350_000_000)


def test_a_trial_within_the_predictions_error_runs():
    assert obstacle({}, LAPTOP, per_sample=int(2.3 * GB)) is None
    assert obstacle({}, LAPTOP, per_sample=int(2.4 * GB))
    assert obstacle(layout(dp=512) | {"global_batch_size": 4096}, LAPTOP) is None


def test_a_limit_for_gpus_skips_no_trial_that_may_run_on_the_cpu():
    maybe = dataclasses.replace(LAPTOP, has_gpus=True)
    assert obstacle({"gpu_mem_limit_in_gb": 1}, maybe, per_sample=GB) is None
    assert obstacle({"gpu_mem_limit_in_gb": 1, "device": "cuda"}, maybe, per_sample=GB)


def test_the_first_releases_rough_sizes_skip_nothing():
    released = {"sizes": program_of(0, per_sample=30 * GB)["sizes"]}
    assert memory_obstacle(project.trial_of().settings, Footprint.of(released), LAPTOP) is None


def test_a_finished_trial_is_not_skipped_on_a_smaller_machine():
    sweeps.swept({})
    plan = sweeps.planned({"sweep": {"grid": {sweeps.RATE: [0.01, 0.02]}}})
    dataclasses.replace(plan, capacity=Capacity(100, 100, has_gpus=False)).freeze()
    assert [each.status for each in sweeps.results_of(Plan.latest(plan.output_dir))] == ["completed", "skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("search", [{}, {"halving": {"stops": [0.5]}}], ids=["grid", "halving"])
def test_the_workflow_skips_a_trial_before_it_starts_and_runs_it_once_it_fits(workdir, search):
    config = project.MLP | {"model": {"factory": "support.factories:Wasteful"}, "global_batch_size": 32}
    config |= {"num_updates": 2, "sweep": {"grid": {"batch_size": [1, 32]}, **search}}
    Path("my.yaml").write_text(yaml.safe_dump(config))

    first = run(workdir, "--resources", "predicted_mb=100")
    small, large = project.table("results/summary.csv")
    assert (small["status"], large["status"], large["batch_size"]) == ("completed", "skipped", "32")
    assert "and this machine has 100 MB" in large["reason"]
    assert first.started == {small["trial"]}
    assert run(workdir, "--resources", "predicted_mb=100").jobs == []

    assert run(workdir).trained == {large["trial"]}
    assert "skipped" not in [row["status"] for row in project.table("results/summary.csv")]
