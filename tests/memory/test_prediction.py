"""The prediction, beside what a rank really allocates."""

import itertools

import numpy as np
import pytest
import torch

from ortsweep.compiler.footprint.live_tensors import NodeUse, highest_lines, live_bytes
from ortsweep.compiler.footprint.tensor_sizes import Size
from ortsweep.jobs.compile import build_artifacts
from ortsweep.memory.footprint import Footprint, bytes_at
from ortsweep.memory.prediction import predict
from ortsweep.parallel import launch
from ortsweep.parallel.mesh import Mesh
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support import project
from support.footprints import program_of
from support.layouts import layout, prepared
from support.mixtures import saved
from support.pretrained import exported

GPT = {
    "model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 32, "layers": 4, "bias": True}},
    "train_data_dir": "train",
    "batch_size": 8,
    "num_updates": 2,
    "training_optimizer_name": "Adam",
    "executor": "torch",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("prediction"))
        project.write_data(project.tokens, length=32)
        yield


def test_a_tensor_lives_until_its_last_view_is_read():
    sizes = dict.fromkeys(["x", "a", "view", "b", "c"], Size(1, 10, True)) | dict.fromkeys("wt", Size(1, 100, False))
    steps = [
        NodeUse(["x", "w"], ["a"], False),
        NodeUse(["a"], ["view"], True),
        NodeUse(["x"], ["b"], False),
        NodeUse(["view", "b"], ["c"], False),
        NodeUse(["w"], ["t"], False),
    ]
    live = live_bytes(steps, sizes, {"w"}, {"c"}, None)
    assert live.tolist() == [[0, 80], [0, 80], [0, 120], [0, 120], [400, 40]]
    assert [bytes_at(highest_lines(live), size) for size in (1, 5, 100)] == [440, 600, 12_000]
    assert live_bytes(steps, sizes, {"w"}, {"c"}, 1)[-1].tolist() == [400, 120]


def learner_of(trial, backend=None):
    settings = trial.settings
    mesh = Mesh(
        backend, settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    )
    return Learner(settings, trial.inputs, load_program(trial.inputs.artifacts), 1, mesh)


def peak_of_allocations(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_size": 32}, {"recompute_activations": True}, {"weights_to_train": ["blocks.3.*"]}],
    ids=["plain", "larger batch", "recomputing", "frozen"],
)
def test_activations_are_what_torch_allocates(shared, settings):
    learner = learner_of(trial := prepared(settings, GPT))
    learner.compute_gradients(1)
    (predicted,) = predict(trial.settings, trial.footprint, on_gpu=False)
    assert predicted.activations == pytest.approx(peak_of_allocations(lambda: learner.compute_gradients(2)), rel=0.15)


def state_bytes(backend, trial):
    learner = learner_of(trial, backend)
    learner.compute_gradients(1)
    state = learner.state
    tensors = [*state.buffers().values(), *state.optimizer.moments, *state.replicas.state.values()]
    tensors += [state.gatherer.window, state.replicas.optimizer_view.gradients]
    tensors += [each.values for each in state.local_weights().values()]
    tensors += filter(torch.is_tensor, [state.replicas.optimizer_view.half_weights])
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    return learner.mesh.stage, sum(storages.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"training_optimizer_name": "SGD"},
        {"weights_to_train": ["blocks.3.*"]},
        layout(dp=4, zero=1),
        layout(dp=4, zero=2),
        layout(dp=4, zero=3),
        layout(dp=2, zero=3) | {"weights_to_train": ["blocks.3.*"], "use_mixed_precision": True},
        layout(dp=2, enable_gradient_compression=True),
        layout(dp=2, tp=2, pp=2, zero=1) | {"use_mixed_precision": True},
    ],
    ids=["SGD", "frozen", "ZeRO-1", "ZeRO-2", "ZeRO-3", "ZeRO-3, frozen in 16 bits", "compression", "all"],
)
def test_model_state_is_what_each_rank_holds(shared, settings):
    trial = prepared(settings, GPT)
    predicted = predict(trial.settings, trial.footprint, on_gpu=False)
    stages, held = zip(*launch(state_bytes, trial, ranks=trial.settings.ranks, backend="in_memory"), strict=True)
    np.testing.assert_allclose([predicted[stage].state for stage in stages], held, rtol=0.05)


@pytest.mark.parametrize(("micro_batches", "in_flight"), [(1, [1, 1, 1, 1]), (3, [3, 3, 2, 1]), (8, [4, 3, 2, 1])])
def test_early_stages_keep_several_micro_batches(shared, micro_batches, in_flight):
    settings = project.trial_of(layout(pp=4) | {"global_batch_size": 8 * micro_batches}, GPT).settings
    stages = predict(settings, Footprint.of(program_of(0, stages=4, per_sample=1000)), on_gpu=False)
    assert [each.activations for each in stages] == [8000 * count for count in in_flight]


@pytest.mark.parametrize("settings", [{}, {"lora.targets": ["q_proj", "experts"], "recompute_activations": True}])
def test_a_mixtures_activations_are_those_of_its_chosen_experts(workdir, settings):
    *_, config = saved("qwen3_moe", num_experts=32, moe_intermediate_size=64, num_hidden_layers=2)
    build_artifacts(trial := exported(config, settings | {"executor": "torch", "skip_padding": False}))
    (learner := learner_of(trial)).compute_gradients(1)
    (predicted,) = predict(trial.settings, trial.footprint, on_gpu=False)
    assert predicted.activations == pytest.approx(peak_of_allocations(lambda: learner.compute_gradients(2)), rel=0.15)
