import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from ortsweep.capture import pytorch
from ortsweep.capture.source import Source
from ortsweep.errors import UserError
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.guard import guard
from ortsweep.store.pretrained import pretrained_model, pretrained_tokenizer
from support.pretrained import ROWS, config_of, exported, save_model, save_tokenizer, write_table
from support.project import exported_weights, write_shards

CLASSIFIER = "sequence_classification"


@pytest.fixture(autouse=True)
def table(workdir):
    write_table()


def message_for(config, overrides=None):
    with pytest.raises(UserError) as caught:
        exported(config, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def graph_of(trial):
    return onnx.load(trial.inputs.model, load_external_data=False).graph


def dropout_rates(trial):
    graph = graph_of(trial)
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    rates = (onnx.numpy_helper.to_array(constants[node.input[1]]) for node in graph.node if node.op_type == "Dropout")
    return sorted(round(float(rate), 3) for rate in rates)


def test_weights_keep_their_names_and_stay_tied():
    folder = save_model("gpt2")
    found = exported_weights(exported(config_of(folder, "causal_lm")))
    expected = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    assert "lm_head.weight" not in found
    assert found.keys() == expected.keys()
    assert all((found[name] == weight.detach().numpy()).all() for name, weight in expected.items())


def test_arguments_reach_the_model():
    config = config_of(save_model("gpt2"), "causal_lm")
    assert dropout_rates(exported(config)) == [0.1] * 4
    assert dropout_rates(exported(config, {"model.args.resid_pdrop": "0.3"})) == [0.1, 0.1, 0.3, 0.3]


def test_a_fresh_head_fits_the_labels_and_follows_the_seed():
    config = config_of(save_model("bert"), CLASSIFIER)
    first, again, other = (exported_weights(exported(config, {"seed": seed})) for seed in (1, 1, 2))
    assert first["classifier.weight"].shape == (3, 16)
    assert all((first[name] == again[name]).all() for name in first)
    assert [name for name in first if (first[name] != other[name]).any()] == ["classifier.weight"]


def test_a_regression_has_one_output():
    write_table(rows=[(text, len(text) / 2) for text, _ in ROWS])
    trial = exported(config_of(save_model("bert"), CLASSIFIER), {"loss": "mse"})
    assert exported_weights(trial)["classifier.weight"].shape == (1, 16)


def test_a_head_of_another_width_is_replaced_and_one_with_other_classes_gets_a_warning(caplog):
    config = config_of("bert", CLASSIFIER)
    save_model("bert", AutoModelForSequenceClassification, num_labels=5)
    assert exported_weights(exported(config))["classifier.bias"].shape == (3,)
    assert "keeps its head" not in caplog.text
    save_model("bert", AutoModelForSequenceClassification, id2label={0: "yes", 1: "no", 2: "perhaps"})
    exported(config)
    assert "learnt the classes yes, no, perhaps, but the data's are numbered maybe, no, yes" in caplog.text


def test_only_a_classifiers_head_starts_at_random_without_a_warning(caplog):
    def warnings():
        return [each.message for each in caplog.records if each.levelname == "WARNING" and "random" in each.message]

    exported(config_of(save_model("llama"), CLASSIFIER))
    assert warnings() == []
    exported(config_of("llama", "causal_lm"))
    assert warnings() == ["These weights are not from `model.huggingface: llama`, and start at random: lm_head.weight."]


def test_ready_shards_under_other_names():
    write_shards("train", ids=np.int32([[5, 6, 0], [7, 0, 0]]), mask=np.uint8([[1, 1, 0], [1, 0, 0]]), y=np.arange(2))
    names = {"ids": "input_ids", "mask": "attention_mask", "y": "labels"}
    settings = {"data": None, "train_data_dir": "train", "input_name_map": names}
    graph = graph_of(exported(config_of(save_model("gpt2"), CLASSIFIER), settings))
    assert [each.name for each in graph.input] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize(
    ("kind", "task", "overrides", "expected"),
    [
        ("gpt2", "causal_lm", {"model.args.dropout": 0}, "Its dropout rates are attn_pdrop, embd_pdrop, resid_pdrop"),
        ("gpt2", "causal_lm", {"model.args.n_layers": 1}, "Did you mean 'n_layer'?"),
        ("gpt2", "causal_lm", {"model.args.cache_dir": "c"}, "`model.args.cache_dir: c` is not a setting"),
        ("gpt2", "causal_lm", {"model.args.summary_first_dropout": 0.5}, "GPT2LMHeadModel does not use it"),
        ("gpt2", "causal_lm", {"model.args.trust_remote_code": True}, "never runs a model's own code"),
        ("gpt2", "causal_lm", {"model.args.resid_pdrop": "high"}, "'resid_pdrop' with value 'high'"),
        ("gpt2", "causal_lm", {"model.args.n_embd": 32}, "but its settings make it"),
        ("gpt2", "causal_lm", {"data.context": 13}, "takes 12. Lower `data.context`"),
        ("gpt2", CLASSIFIER, {"model.args.num_labels": 4}, "the labels decide"),
        ("bert", "causal_lm", {}, "sees the tokens that it should predict"),
    ],
)
def test_a_mistake_is_explained(kind, task, overrides, expected):
    assert expected in message_for(config_of(save_model(kind), task), overrides)


def test_a_tokenizer_that_outgrows_the_model_is_refused():
    assert "knows only 8 tokens" in message_for(config_of(save_model("gpt2", vocab_size=8), CLASSIFIER))


def test_a_single_class_is_refused():
    write_table(rows=[("a", "yes"), ("b", "yes")])
    assert "only one class" in message_for(config_of(save_model("bert"), CLASSIFIER))


def test_damaged_weights_are_explained():
    Path(save_model("gpt2"), "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "gpt2/model.safetensors is cut short, or no safetensors" in message_for(config_of("gpt2", "causal_lm"))


def test_a_trace_that_froze_a_choice_is_refused(monkeypatch):
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, states: states if len(states) == 2 else torch.tanh(states))
    build_artifacts(trial := exported(config_of(save_model("gpt2"), "causal_lm")))
    with pytest.raises(
        UserError, match=r"differs from PyTorch's .* 'transformer\.h\.0.* depends on the data or on the"
    ):
        guard(trial)


def test_a_models_own_code_never_runs():
    folder = Path(save_model("gpt2"))
    (folder / "own.py").write_text("open('ran', 'w')")
    changes = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    assert "needs its own Python code" in message_for(config_of("gpt2", "causal_lm"))
    assert not Path("ran").exists()


def test_without_transformers_the_message_says_how_to_install_it(monkeypatch):
    config = config_of(save_model("gpt2"), "causal_lm")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[huggingface]'" in message_for(config)


def test_a_download_takes_only_what_is_needed_and_then_stands_alone(monkeypatch):
    snapshot = Path(save_model("gpt2", AutoModelForCausalLM))
    for name in ("own.py", "pytorch_model.bin", "chat_template.jinja"):
        (snapshot / name).touch()
    asked = set()

    def snapshot_download(name, revision, **_):
        asked.add((name, revision))
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    trial = exported(config_of("owner/tiny@v2", "causal_lm"))
    assert asked == {("owner/tiny", "v2")}
    copied = {path.name: path.is_symlink() for path in pretrained_model(trial.settings).folder.iterdir()}
    of_tokenizer = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    assert copied == dict.fromkeys(["config.json", "model.safetensors", "generation_config.json", *of_tokenizer], False)
    assert (pretrained_tokenizer(trial.settings).folder / "chat_template.jinja").is_file()


def test_a_failed_download_is_one_line(monkeypatch):
    def snapshot_download(*_, **__):
        raise OSError("404 Client Error.\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    message = message_for(config_of("owner/absent", "causal_lm"))
    assert message.startswith("`model.huggingface: owner/absent` is no folder here, and could not be downloaded")
    assert not Path("results/pretrained").exists()


def test_a_factory_learns_its_sizes_from_the_tokenizer():
    Path("bag.py").write_text(
        "from torch import nn\n"
        "class Bag(nn.Embedding):\n"
        "    def __init__(self, vocabulary_size, num_outputs): super().__init__(vocabulary_size, num_outputs)\n"
        "    def forward(self, input_ids, attention_mask):\n"
        "        return (super().forward(input_ids) * attention_mask[..., None]).sum(1)\n"
    )
    config = config_of(None, None) | {"model": {"factory": "bag.py:Bag"}}
    settings = {"data.tokenizer": save_tokenizer("words")}
    assert exported_weights(exported(config, settings))["weight"].shape == (17, 3)
    packed = settings | {"data.pack": True, "model.factory": "ortsweep.models.gpt:gpt", "model.args.layers": 1}
    assert graph_of(exported(config, packed)).output[0].type.tensor_type.shape.dim[-1].dim_value == 17


@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal_lm"), ("llama", "causal_lm"), ("bert", CLASSIFIER)])
def test_long_texts_are_traced_short_and_give_the_same_file(kind, task, monkeypatch):
    write_table(rows=[(text * 20, label) for text, label in ROWS])
    config, lengths = config_of(save_model(kind, max_position_embeddings=100), task), []
    trace = pytorch.trace
    monkeypatch.setattr(
        pytorch, "trace", lambda x, *rest: lengths.append(x.inputs["input_ids"].shape[1]) or trace(x, *rest)
    )
    short = exported(config, {"data.context": 100}).inputs.model.read_bytes()
    monkeypatch.setattr(Source, "for_trial_runs", lambda source: source)
    shutil.rmtree("results")
    assert exported(config, {"data.context": 100}).inputs.model.read_bytes() == short
    assert lengths == [48, 48, 100, 100]


def test_a_model_that_treats_long_texts_differently_is_traced_at_their_length(monkeypatch):
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, states: torch.sin(states) if states.shape[1] > 64 else states)
    config = config_of(save_model("gpt2", max_position_embeddings=100), CLASSIFIER)
    graph = graph_of(exported(config, {"data.context": 100}))
    assert "Sin" in {node.op_type for node in graph.node}
