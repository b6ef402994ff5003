"""Whole trials against transformers' own models in PyTorch, on the same batches."""

import os
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ortsweep.jobs.evaluate import evaluate
from ortsweep.report.summary import summarize
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.pretrained import NO_DROPOUT, ROWS, config_of, everything_in, save_model, trained, write_table
from support.project import exported_weights, final_weights, load_into, metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

REVIEWS = [
    ("A fine, warm film that earns its ending.", "good"),
    ("Dull.", "bad"),
    ("I would gladly see it again", "good"),
    ("The plot makes no sense, and nobody on screen seems to care about that at all.", "bad"),
    ("Wonderful acting!", "good"),
    ("We left after half an hour.", "bad"),
]


def in_pytorch(trial, head, **settings):
    """The checkpoint as transformers loads it. Only a fresh head is taken from the export."""
    folder, arguments = pretrained_model(trial.settings).folder, trial.settings.model.args
    model, loading = head.from_pretrained(folder, output_loading_info=True, **arguments, **settings)
    initial = exported_weights(trial)
    return load_into(model, {name: initial[name] for name in loading["missing_keys"]}).train()


def assert_follows(trial, model, optimizer, max_norm=float("inf")):
    samples = {name: torch.tensor(values) for name, values in everything_in(trial.inputs.data.train).items()}
    labels, size = samples.pop("labels"), trial.settings.batch_size
    losses, norms = [], []
    for update in range(trial.settings.num_updates):
        rows = torch.arange(update * size, (update + 1) * size) % len(labels)
        logits = model(**{name: values[rows] for name, values in samples.items()}).logits
        loss = functional.cross_entropy(logits.flatten(0, -2), labels[rows].flatten())
        optimizer.zero_grad()
        loss.backward()
        # In float32, PyTorch's own norm of a large embedding's gradient is off by more than the tolerance.
        norm = sum(weight.grad.double().square().sum() for weight in model.parameters()).sqrt()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm.float())
        optimizer.step()
        losses.append(loss.item())
        norms.append(norm.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4)
    np.testing.assert_allclose(metrics(trial, "grad_norm"), norms, rtol=1e-4)
    return losses


def skip_if_unreachable(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")


def test_distilgpt2_fine_tunes_as_in_pytorch():
    skip_if_unreachable(name := "distilbert/distilgpt2")
    write_table(rows=REVIEWS[:3])
    settings = {"batch_size": 2, "data.context": 12, "training_optimizer_name": "Adam", "lr_params.initial_lr": 3e-5}
    trial = trained(config_of(name, "causal_lm", **NO_DROPOUT["gpt2"]), settings, threads=2)
    model = in_pytorch(trial, AutoModelForCausalLM)
    losses = assert_follows(trial, model, torch.optim.Adam(model.parameters(), 3e-5), max_norm=1)
    assert losses[-1] < losses[0] - 0.5


def test_minilm_fine_tunes_as_in_pytorch():
    skip_if_unreachable(name := "sentence-transformers/all-MiniLM-L6-v2")
    write_table(rows=REVIEWS)
    settings = {"batch_size": 6, "data.context": 16, "training_optimizer_name": "Adam", "lr_params.initial_lr": 1e-4}
    trial = trained(config_of(name, "sequence_classification", **NO_DROPOUT["bert"]), settings, threads=2)
    model = in_pytorch(trial, AutoModelForSequenceClassification)
    losses = assert_follows(trial, model, torch.optim.Adam(model.parameters(), 1e-4), max_norm=1)
    assert losses[-1] < losses[0] - 0.02


# Llama's padding token ends each text here, and PyTorch gives its embedding no gradient.
@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("llama", {"pad_token_id": 0})])
def test_a_language_model_trains_and_its_weights_go_back_into_transformers(kind, settings):
    write_table()
    folder = save_model(kind, AutoModelForCausalLM, **settings)
    trial = trained(config_of(folder, "causal_lm", **NO_DROPOUT[kind]), {"lr_params.initial_lr": 0.1})
    model = in_pytorch(trial, AutoModelForCausalLM)
    assert_follows(trial, model, torch.optim.SGD(model.parameters(), 0.1))

    reloaded = AutoModelForCausalLM.from_pretrained(folder)
    reloaded.load_state_dict({name: torch.tensor(value) for name, value in final_weights(trial).items()}, strict=False)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_a_classifier_trains_and_is_blind_to_padding(kind):
    write_table()
    folder = save_model(kind)
    trial = trained(config_of(folder, "sequence_classification", **NO_DROPOUT[kind]), {"lr_params.initial_lr": 0.1})
    model = in_pytorch(trial, AutoModelForSequenceClassification, num_labels=3, pad_token_id=int(kind == "bert"))
    assert_follows(trial, model, torch.optim.SGD(model.parameters(), 0.1))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    unpadded = torch.cat([model.eval()(**tokenizer(text, return_tensors="pt")).logits for text, _ in ROWS])
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    samples = everything_in(trial.inputs.data.train)
    samples["input_ids"][samples["attention_mask"] == 0] = 7  # whatever fills the padding
    (padded,) = session.run(None, {each.name: samples[each.name] for each in session.get_inputs()})
    np.testing.assert_allclose(padded, unpadded.detach(), rtol=1e-4, atol=1e-5)


def test_dropout_is_on_in_training():
    write_table()
    config = config_of(save_model("bert"), "sequence_classification")
    with_dropout, without = trained(config), trained(config, {"model.args": NO_DROPOUT["bert"]})
    assert metrics(with_dropout, "loss")[0] != pytest.approx(metrics(without, "loss")[0], rel=1e-3)


def test_an_onnx_file_takes_a_tokenizer_too():
    write_table()
    config = config_of(save_model("bert"), "sequence_classification")
    direct = trained(config)
    from_file = trained(config, {"model": {}, "model_path": str(direct.inputs.model), "data.tokenizer": "bert"})
    assert from_file.name != direct.name
    assert metrics(from_file, "loss") == metrics(direct, "loss")


def test_best_holds_the_winners_tokenizer_and_never_a_stale_one():
    write_table()
    trial = trained(config_of(save_model("gpt2"), "sequence_classification"), {"data.context": 3})
    evaluate(trial)
    summarize(plan_sweep(trial.config))
    tokenizer = transformers.AutoTokenizer.from_pretrained("results/best/tokenizer")
    assert tokenizer(["a b c d", "a"], padding=True)["input_ids"] == [[5, 6, 7, 8], [5, 0, 0, 0]]

    project.write_data()
    summarize(plan_sweep(project.run().config))
    assert not Path("results/best/tokenizer").exists()
