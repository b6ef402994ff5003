"""What a rank holds and sends under ZeRO stage 3. The other files here compare the weights that it trains."""

import math
import threading

import pytest

from ortsweep.store.programs import load_program
from ortsweep.training.gathering import Gatherer
from ortsweep.training.learner import Learner
from support.layouts import assert_same_training, layout, trained
from support.project import final_weights, same_bits

pytestmark = pytest.mark.usefixtures("transformer")

FROZEN = {"weights_not_to_train": ["gpt.tokens.*", "gpt.blocks.1.*"]}


def test_frozen_weights_are_sharded_too(executor, monkeypatch):
    reference, held, apply = trained(FROZEN), [], Learner.apply_gradients

    def counting(learner, update, stop):
        if update == 1:
            elements = sum(len(each.values) for each in learner.state.local_weights().values())
            held.append((elements, len(learner.state.gatherer.window) // 4))
        return apply(learner, update, stop)

    monkeypatch.setattr(Learner, "apply_gradients", counting)
    assert_same_training(trial := trained(layout(dp=3, zero=3) | FROZEN), reference)
    sizes = {name: math.prod(shape) for name, shape in load_program(trial.inputs.artifacts).shapes.items()}
    one_layer = sum(size for name, size in sizes.items() if name.startswith("gpt.blocks.0."))
    assert sum(elements for elements, _ in held) == sum(sizes.values())
    for elements, window in held:
        assert elements == pytest.approx(sum(sizes.values()) / 3, rel=0.01)
        assert window == one_layer  # an attention and an MLP


@pytest.mark.parametrize("recomputes", [False, True])
def test_each_pass_gathers_a_weight_at_most_once_and_in_the_background(recomputes, executor, monkeypatch):
    gather, gathered, threads = Gatherer._gather, [], set()

    def noting(gatherer, phase):
        gathered.extend(phase.weights)
        threads.add(threading.current_thread().name)
        gather(gatherer, phase)

    monkeypatch.setattr(Gatherer, "_gather", noting)
    one_micro_batch = {"num_updates": 1, "batch_size": 6, "recompute_activations": recomputes}
    trained(layout(dp=2, zero=3) | one_micro_batch)
    assert {gathered.count(name) for name in gathered if "blocks" in name and name.endswith("weight")} == {2 * 2}
    assert all(name.startswith("communication") for name in threads)


def bytes_of_model_state(state):
    """Of all memory behind the weights, the gradients, the moments and the windows through which they travel."""
    tensors = [*state.buffers().values(), state.gatherer.window]
    for kind in ("weights", "gradients", "first_moments", "second_moments"):
        tensors += [each.values for each in state.local(kind).values()]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.slow
def test_four_ranks_each_hold_at_most_35_percent_of_the_model_state(executor, monkeypatch):
    """With GPT-2's proportions: 31% of the weights are an embedding, which is also the output layer."""
    held, apply = [], Learner.apply_gradients

    def counting(learner, update, stop):
        held.append(bytes_of_model_state(learner.state))
        return apply(learner, update, stop)

    monkeypatch.setattr(Learner, "apply_gradients", counting)
    model = {"factory": "support.factories:with_large_vocabulary"}
    settings = {"model": model, "num_updates": 2, "batch_size": 1, "global_batch_size": 8, "test_data_dir": None}
    reference = trained(settings)
    assert_same_training(trained(settings | layout(dp=4, zero=3, minimum_parameter_group_size=1)), reference)
    assert max(held[2:]) <= 0.35 * held[0]


@pytest.mark.slow
def test_mixed_precision_gives_the_bits_of_stage_2(executor):
    narrow = {"use_mixed_precision": True, "use_bfloat16": True, "num_updates": 3} | FROZEN
    found, expected = (final_weights(trained(layout(dp=2, zero=stage) | narrow)) for stage in (3, 2))
    assert same_bits(found, expected)
