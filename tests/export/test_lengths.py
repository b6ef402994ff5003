"""A delivered model gives the original's outputs at each length that it takes."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

from ortsweep.compiler.length_limit import limit_in
from ortsweep.ir.reading import read_model
from ortsweep.jobs.guard import guard
from support import project
from support.pretrained import CONFIGS, save_tokenizer, trained
from support.project import PLAIN_SGD, final_weights, load_into, metrics, relative_error, write_shards

pytestmark = pytest.mark.usefixtures("workdir")

LONGROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 12}
PHI = {"max_position_embeddings": 96, "original_max_position_embeddings": 12, "pad_token_id": None}


def lengths_taken(trial, original, lengths):
    session, taken = onnxruntime.InferenceSession(trial.folder / "model.onnx"), []
    for length in lengths:
        tokens = np.random.default_rng(length).integers(0, 11, (2, length))
        try:
            (found,) = session.run(None, {"input_ids": tokens})
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
            continue
        assert relative_error(found, original(torch.tensor(tokens)).detach().numpy()) < 1e-5, length
        taken.append(length)
    return taken


@pytest.mark.parametrize(
    ("kind", "settings", "context", "taken"),
    [
        ("phi3", PHI | {"rope_parameters": LONGROPE}, 8, [1, 8, 12, 13, 16, 40]),
        pytest.param("phi3", PHI | {"rope_parameters": LONGROPE}, 16, [1, 8, 12, 13, 16, 40], marks=pytest.mark.slow),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 8, [1, 8, 12]),
    ],
)
def test_positions_that_change_with_the_length(kind, settings, context, taken):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS["llama"] | settings)
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(kind)
    tokens = torch.randint(3, 17, (4, context))
    write_shards("train", input_ids=tokens.numpy(), labels=tokens.numpy())
    base = {"model": {"huggingface": save_tokenizer(kind), "task": "causal_lm"}, "train_data_dir": "train"}
    trial = trained(base | PLAIN_SGD | {"batch_size": 4, "num_updates": 1})
    assert guard(trial).largest_error < 1e-4
    assert metrics(trial, "loss") == pytest.approx([model(tokens, labels=tokens).loss.item()], rel=1e-5)
    load_into(model, final_weights(trial)).eval()
    assert lengths_taken(trial, lambda x: model(x).logits, [1, 8, 12, 13, 16, 40]) == taken
    assert limit_in(read_model(trial.folder / "model.onnx")) == (None if 40 in taken else taken[-1])


def checked(h):
    assert h.shape[1] <= 1000
    return h


WAYS = {
    "long": lambda h: h * (2 if h.shape[1] > 20 else 1),
    "very long": lambda h: h * (2 if h.size(1) // 100 >= 10 else 1),
    "a little": lambda h: h * (1.0001 if torch.arange(h.shape[1]).max() >= 20 else 1),
    "two steps": lambda h: h.tanh() if h.shape[1] > 8 and h.shape[1] > 39 else h,
    "one length": lambda h: h.tanh() if h.shape[1] == 40 else h,
    "short": lambda h: h.tanh() if h.shape[1] < 3 else h,
    "wide": lambda h: h.tanh() if h.shape[2] > 6 else h,  # as wide as the samples are long
    "checked": checked,
    "the same": lambda h: h[:, : h.shape[1]] if h.shape[1] > 20 else h,
}


class ByLength(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.table, self.head, self.way = nn.Embedding(11, 6), nn.Linear(6, 11), WAYS[way]

    def forward(self, input_ids):
        return self.head(self.way(self.table(input_ids)))


@pytest.mark.parametrize(
    ("way", "longest"),
    [("long", 20), ("very long", 999), ("a little", 20), ("one length", 39), ("two steps", 39)]
    + [("short", None)]
    + [(way, 1000) for way in ("wide", "checked", "the same")],
)
def test_a_length_that_the_graph_lacks_is_refused(way, longest):
    project.write_data(project.tokens)
    trial = project.run({"model": {}, "model.factory": f"{__file__}:ByLength", "model.args": {"way": way}})
    lengths = [1, 2, 6, 20, 21, 39, 40, 999, 1000]
    expected = [each for each in lengths if each <= longest] if longest else [6]
    assert lengths_taken(trial, load_into(ByLength(way), final_weights(trial)), lengths) == expected
