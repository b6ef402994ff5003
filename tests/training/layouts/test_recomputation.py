"""`recompute_activations` gives the weights that keeping them gives, and keeps little."""

import pytest
from torch import Tensor

from ortsweep.ir.program import gradient_of
from ortsweep.runtime.segments import cut
from ortsweep.store.programs import load_program
from ortsweep.training.stage_runner import StageRunner
from support import families
from support.layouts import assert_same_training, layout, prepared, trained
from support.project import final_weights, metrics, same_bits
from support.targets import training_graph

RECOMPUTING = {"recompute_activations": True}


@pytest.mark.usefixtures("transformer", "executor")
@pytest.mark.parametrize(
    "settings",
    [{}, layout(dp=2, zero=3), pytest.param(layout(dp=2, tp=2, pp=2, zero=3), marks=pytest.mark.slow)],
    ids=["alone", "zero3", "3d-zero3"],
)
def test_lamb_with_dropout(settings):
    assert_same_training(trained(settings | RECOMPUTING), trained({}))


@pytest.mark.usefixtures("transformer", "executor")
@pytest.mark.slow
def test_mixed_precision_rounds_the_same_way_again():
    narrow = {"use_mixed_precision": True, "use_bfloat16": True, "num_updates": 3}
    assert same_bits(final_weights(trained(narrow | RECOMPUTING)), final_weights(trained(narrow)))


@pytest.mark.usefixtures("workdir", "executor")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_batch_norm_moves_its_statistics_once():
    base = families.config("resnet") | {"num_updates": 3}
    assert_same_training(trained(RECOMPUTING, base), trained({}, base), tolerance=1e-6)


def segments_of(trial, target, **options):
    program = load_program(trial.inputs.artifacts)
    (stage,) = program.stages
    model = training_graph(trial, target)
    return cut(model, list(map(gradient_of, stage.trained)), (), False, stage.trained, **options)


def count(segments, operator):
    return sum(node.op_type == operator for each in segments for node in each.model.graph.node)


@pytest.mark.usefixtures("transformer")
@pytest.mark.parametrize("target", ["native", "cpu", "torch"])
def test_only_the_input_of_each_block_is_kept(target):
    forward, *backward = segments_of(prepared({}), target, recomputes=True)
    made = {each.name for each in forward.model.graph.output}
    # Three layers have six blocks. A seventh segment may repeat the embedding.
    kept = [{each.name for each in segment.model.graph.input} & made for segment in backward[:6]]
    assert [sum("grad" not in name.lower() for name in names) for names in kept[:5]] == [1] * 5
    assert len(backward) in (6, 7)


@pytest.mark.usefixtures("transformer")
def test_no_sum_over_ranks_is_repeated():
    trial = prepared(layout(tp=2))
    plain, again = (segments_of(trial, "torch", recomputes=each) for each in (False, True))
    assert [each.all_reduce for each in again if each.all_reduce] == [x.all_reduce for x in plain if x.all_reduce]
    assert count(again, "FusedAttention") == 2 * count(plain, "FusedAttention") == 6


@pytest.mark.usefixtures("transformer")
def test_attention_that_draws_its_own_masks_is_not_repeated():
    assert count(segments_of(prepared({}), "torch", recomputes=True, deterministic=False), "FusedAttention") == 3


@pytest.mark.usefixtures("transformer", "executor")
def test_a_stage_holds_far_less_for_a_micro_batch_in_flight(monkeypatch):
    forward, held = StageRunner.forward, []

    def measuring(runner, values):
        forward(runner, values)
        held.append(sum(each.nbytes for each in values.values() if isinstance(each, Tensor)))

    monkeypatch.setattr(StageRunner, "forward", measuring)
    sizes = []
    for settings in ({}, RECOMPUTING):
        held.clear()
        assert metrics(trained(layout(pp=2) | settings | {"num_updates": 1}), "loss")
        sizes.append(max(held))
    assert sizes[1] < 0.3 * sizes[0]
