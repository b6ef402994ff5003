"""Fused regions on batches of one shape, and what happens where a region or a CUDA graph cannot be made."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx import ModelProto
from torch._dynamo.utils import counters

from ortsweep.errors import UserError
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.places import COUNTED_PLACES, COUNTED_TOKENS, TEXT_STARTS, TOKEN_PLACES, declare_places
from ortsweep.runtime.torch import cuda_graphs
from ortsweep.runtime.torch.regions import inductor, region
from ortsweep.runtime.torch.regions.signature import Signature
from ortsweep.training.shaping import _TOKENS, Shaping, _rounded
from support import families, layouts, project
from support.families import PRECISIONS
from support.fusing import FUSED, Replays, ran_fused, watching_regions
from support.layouts import assert_same_training, layout
from support.project import final_weights, metrics, same_bits

pytestmark = pytest.mark.usefixtures("workdir")
TORCH, SHORT = {"executor": "torch"}, {"num_updates": 4}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("resnet", "float32"), ("gpt2", "float16"), ("llama", "bfloat16")])
def test_fused_updates_follow_the_unfused_ones(name, precision):
    config = families.config(name, dropout=0.1) | PRECISIONS[precision] | SHORT
    with watching_regions(with_inductor=False) as regions:
        fused = layouts.trained(FUSED, config)
    assert ran_fused(regions) and len(regions) <= 16
    for column in ("loss", "grad_norm"):
        expected = metrics(layouts.trained(TORCH, config), column)
        np.testing.assert_allclose(metrics(fused, column), expected, rtol=1e-4 if precision == "float32" else 2e-2)


@pytest.mark.slow
def test_layers_and_batch_sizes_share_their_regions():
    project.write_data(project.tokens)
    with watching_regions(with_inductor=False) as regions:
        counts = []
        for layers, batch_size in [(3, 2), (5, 3)]:
            model = {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 8, "layers": layers}}
            layouts.trained(
                FUSED | {"batch_size": batch_size, "num_updates": 1}, layouts.TRANSFORMER | {"model": model}
            )
            counts.append(len(regions))
    assert ran_fused(regions) and counts[0] == counts[1]


@pytest.mark.slow
def test_gradients_that_are_sent_early_are_written_in_time():
    config = families.config("llama") | SHORT
    sending = layout(dp=2, zero=2, minimum_parameter_group_size=1, overlap=True) | {"batch_size": 2}
    with watching_regions(with_inductor=False) as regions, Replays().in_use():
        assert_same_training(layouts.trained(FUSED | sending, config), layouts.trained({}, config))
    assert ran_fused(regions)


def failing(*_):
    raise RuntimeError("no such luck")


@pytest.mark.parametrize(
    ("module", "function", "missed"),
    [
        (inductor, "lowered", "some fused kernels"),
        ("ortsweep.runtime.torch.regions.fusing", "Cut", "fused regions"),
        (cuda_graphs, "capture", "CUDA graphs"),
    ],
)
def test_training_goes_on_without_what_fails_and_says_so_once(module, function, missed, monkeypatch, caplog):
    project.write_data()
    expected = project.run(TORCH)
    with watching_regions(with_inductor=False), Replays().in_use(), monkeypatch.context() as patch:
        patch.setattr(region.Region, "has_failed", False)
        patch.setattr(*([f"{module}.{function}"] if isinstance(module, str) else [module, function]), failing)
        trial = project.run(TORCH | {"output_dir": "again"} if missed == "CUDA graphs" else FUSED)
    (warning,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert f"goes on without {missed}" in warning and "no such luck" in warning
    assert_same_training(trial, expected, 1e-6)


def test_a_replay_gives_the_same_bits():
    project.write_data()
    with Replays().in_use() as replays:
        replayed = project.run(TORCH | {"output_dir": "replayed", "global_batch_size": 16})
        project.run(TORCH | {"output_dir": "unrecorded", "cuda_graphs": False})
    assert (replays.recorded, replays.replayed) == (1, 11)
    assert same_bits(final_weights(replayed), final_weights(project.run(TORCH | {"global_batch_size": 16})))


def inputs_at(batch, length):
    rows = torch.arange(batch * length * 6.0).view(batch * length, 6)
    return [rows[:, :4], torch.ones(length + 1, batch).t(), [batch, length, 4], 0.5]


def summed(rows, weights, shape, factor):
    return (rows.reshape(shape) * weights.narrow(1, 1, shape[1]).unsqueeze(2) * factor).sum(1), rows.sum(0)


@pytest.mark.slow
def test_inductors_kernels_take_any_size_and_any_strides(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", inductor.default_cache_dir())
    signature = Signature.of(inputs_at(8, 32), inputs_at(37, 31))
    fused = region.Region(summed, signature, torch.device("cpu"), True)
    for batch, length in [(5, 7), (1, 9), (3, 1), (1, 1), (40, 33)]:
        inputs = inputs_at(batch, length)
        for given in (inputs, [x.contiguous() for x in inputs[:2]] + inputs[2:]):
            torch.testing.assert_close(list(fused.run(*given)), list(summed(*given)))
    assert fused.unfused_runs == 0 and list(tmp_path.glob("cache/regions/*/fxgraph/*"))
    other = [*inputs[:3], 0.25]
    torch.testing.assert_close(list(fused.run(*other)), list(summed(*other)))
    assert fused.unfused_runs == 1
    hits = counters["inductor"]["fxgraph_cache_hit"]
    region.Region(summed, signature, torch.device("cpu"), True).run(*inputs)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_rounding_adds_few_tokens_and_leaves_few_sizes():
    sizes = np.arange(1024, 16385)
    rounded = np.array([_rounded(int(size), _TOKENS) for size in sizes])
    assert (rounded >= sizes).all() and (rounded / sizes).max() <= 1.125 and (rounded / sizes).mean() < 1.05
    assert len(set(rounded)) == 33


@pytest.mark.parametrize(("is_void", "raised"), [(True, UserError), (False, torch.OutOfMemoryError)])
def test_only_a_void_recording_ends_the_trial(is_void, raised, monkeypatch):
    @contextlib.contextmanager
    def recording(*_, **__):
        yield
        if is_void:
            raise RuntimeError("operation failed due to a previous error during capture")

    def work():
        raise torch.OutOfMemoryError("the cause")

    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    with pytest.raises(raised, match="the cause.*cuda_graphs: false" if is_void else "the cause"):
        cuda_graphs.capture(work, None, None)


def test_conversations_of_any_length_and_share_of_answers_need_few_graphs():
    random, lengths = np.random.default_rng(0), Lengths(4096, ["labels", "attention_mask"], {"attention_mask": 0})
    declare_places(model := ModelProto(), [TOKEN_PLACES, COUNTED_PLACES, COUNTED_TOKENS])
    shaping, shapes = Shaping(SimpleNamespace(lengths=lengths), model, "rounded"), set()
    for _ in range(1000):
        ends = random.lognormal(6, 0.9, (4, 1)).clip(16, 4096)
        mask = np.arange(4096) < ends
        labels = np.where(mask & (np.arange(4096) > ends * random.uniform(0.1, 0.9, (4, 1))), 1, -100)
        inputs = shaping.inputs_for({"attention_mask": mask * 1, "labels": labels}, None)
        assert (labels.ravel()[inputs[COUNTED_PLACES]] == 1).sum() == (labels == 1).sum()
        assert np.diff(inputs[TEXT_STARTS]).max() <= 4096 and inputs[TEXT_STARTS][-1] == len(inputs[TOKEN_PLACES])
        shapes.add(tuple(each.shape for each in inputs.values()))
    assert len(shapes) < cuda_graphs._MOST_SHAPES / 4


def test_a_recorded_segment_reads_an_input_that_was_replaced_after_an_earlier_one(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "upload_ahead", lambda *_: [])
    recordings, fed = cuda_graphs.Recordings({"first", "second"}, torch.device("cpu")), SimpleNamespace(fed=["x"])
    with Replays().in_use() as graphs:
        for number in range(3):
            recordings.run(0, lambda x: {"first": x[0] + 0}, fed, values := {"x": torch.tensor(number)})
            values["x"] = torch.tensor(10 + number)
            recordings.run(1, lambda x: {"second": x[0] + 0}, fed, values)
            assert (values["first"], values["second"]) == (number, 10 + number)
    assert graphs.replayed == 4
