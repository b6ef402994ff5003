"""What transformers does with start tokens, labels, added tokens, class numbers and packed documents."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.evaluation.predict import predict
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.store.description import read_description
from ortsweep.store.programs import load_program
from support import project
from support.chats import CHATS, chat_config, save_chat_model, template_of, write_chats, write_rows
from support.pretrained import NO_DROPOUT, ROWS, config_of, everything_in, exported, save_model, trained, write_table
from support.project import exported_weights, metrics, record, write_shards
from support.targets import training_graph

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

CLASSIFIER = "sequence_classification"
TEXTS = ["What is the capital", "Say yes.", "You are welcome", "Hello", "Add 2 and 3."]
AT_REST = {"lr_params.initial_lr": 0, "num_updates": 1}


def loss_of(model, documents):
    """transformers' mean loss over all counted tokens, with each document on its own. A document has its labels."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in documents]
    losses = [model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss for tokens, labels in documents]
    return sum(count * loss for count, loss in zip(counts, losses, strict=True)) / sum(counts)


def whole_documents(tokenizer):
    return [([*tokenizer(text)["input_ids"], tokenizer.eos_token_id],) * 2 for text in TEXTS]


def test_texts_start_with_the_tokenizers_own_start_in_training_and_in_predict():
    folder = save_chat_model()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    trial = trained(chat_config(train=write_rows({"text": text} for text in TEXTS), context=12), AT_REST)
    joined = [token for tokens, _ in whole_documents(tokenizer) for token in tokens]
    assert everything_in(trial.inputs.data.train)["input_ids"].ravel().tolist()[: len(joined) - 1] == joined[:-1]

    Path("prompts.txt").write_text("\n".join(TEXTS))
    predict(trial.folder, Path("prompts.txt"), Path("out.csv"))
    with Path("out.csv").open(newline="") as stream:
        found = [float(row["probability_next"]) for row in csv.DictReader(stream)]
    scores = (model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in TEXTS)
    np.testing.assert_allclose(found, [each.softmax(0).max().item() for each in scores], rtol=1e-4)

    Path("a.txt").write_text(TEXTS[0])
    of_file = exported(chat_config(train="a.txt", context=3)).inputs.data.train
    assert everything_in(of_file)["input_ids"][0].tolist() == joined[:3]


def test_labels_that_equal_the_tokens_are_shifted_in_each_folder_of_shards():
    folder, tokens = save_model("llama", AutoModelForCausalLM), np.random.default_rng(0).integers(3, 17, (6, 8))
    labels = np.where(np.arange(8) < np.arange(6)[:, None], -100, tokens)
    following = np.concatenate([labels[:, 1:], np.full((6, 1), -100)], 1)
    write_shards("train", ids=tokens.astype(np.uint16), y=labels)
    write_shards("validation", ids=tokens.astype(np.uint16), y=following)
    write_shards("test", ids=tokens.astype(np.uint16), y=labels)
    settings = {"data": None, "batch_size": 6, "input_name_map": {"ids": "input_ids", "y": "labels"}}
    settings |= {f"{part}_data_dir": part for part in ("train", "validation", "test")}
    evaluate(trial := trained(config_of(folder, "causal_lm"), settings | AT_REST))
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(tokens), labels=torch.tensor(labels)).loss
    evaluation = record(trial, "evaluation.json")
    found = [*metrics(trial, "loss"), evaluation["validation_loss"], evaluation["test_loss"]]
    np.testing.assert_allclose(found, expected.item(), rtol=1e-5)

    # So a trial that an earlier release trained on unshifted labels starts again.
    hashes = build_artifacts(trial).hashes
    shutil.copytree("validation", "train", dirs_exist_ok=True)
    assert build_artifacts(trial).hashes["model"] != hashes["model"]


def test_a_factorys_labels_that_equal_its_tokens_stay_and_get_a_warning(caplog):
    tokens = np.random.default_rng(0).integers(0, 11, (8, 6))
    write_shards("train", input_ids=tokens, labels=tokens)
    settings = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "test_data_dir": None}
    trial = project.prepare(settings | {"model.args": {"width": 16, "layers": 1}})
    feed = Feed(Shards(Path("train")), load_program(trial.inputs.artifacts).inputs)
    assert (feed.batch(np.arange(8))["labels"] == tokens).all()
    assert "If the model is to predict the next token, shift them" in caplog.text


@pytest.mark.parametrize(
    ("kind", "task", "in_config"),
    [("llama", CLASSIFIER, False), ("llama", "causal_lm", True), ("gpt2", "causal_lm", False)],
)
def test_the_embedding_grows_to_fit_added_tokens(kind, task, in_config):
    head = AutoModelForSequenceClassification if task == CLASSIFIER else AutoModelForCausalLM
    folder = save_model(kind, head, num_labels=3)
    model, tokenizer = head.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens("new")
    tokenizer.save_pretrained(folder)
    if in_config:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token_id": 17}))
    write_table(rows=(rows := [*ROWS[:5], ("a new", "maybe")]))
    trial = trained(config_of(folder, task, **NO_DROPOUT[kind]), AT_REST | {"batch_size": 6, "data.pack": False})

    model.resize_token_embeddings(len(tokenizer))  # which starts the new rows at the mean, and adds a little noise
    if task == CLASSIFIER:
        scores = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text, _ in rows])
        classes = torch.tensor([["maybe", "no", "yes"].index(label) for _, label in rows])
        expected = torch.nn.functional.cross_entropy(scores, classes)
    else:
        expected = loss_of(model, [([0, *tokenizer(text)["input_ids"], 0],) * 2 for text, _ in rows])
    np.testing.assert_allclose(metrics(trial, "loss"), expected.item(), rtol=1e-4)


def test_it_grows_for_data_that_came_tokenized_too():
    tokenizer = AutoTokenizer.from_pretrained(folder := save_model("llama", AutoModelForCausalLM))
    tokenizer.add_tokens("new")
    tokenizer.save_pretrained(folder)
    np.savez("a.npz", input_ids=[[5, 17, 6]] * 2, labels=[[5, 17, 6]] * 2)
    trial = exported(config_of(folder, "causal_lm") | {"data": {"train": "a.npz", "test_fraction": 0}})
    assert exported_weights(trial)["lm_head.weight"].shape == (18, 16)


def test_a_pretrained_head_keeps_its_class_numbers():
    names = ["YES", "MAYBE", "NO"]
    folder = save_model("llama", AutoModelForSequenceClassification, id2label=dict(enumerate(names)), pad_token_id=1)
    head = AutoModelForSequenceClassification.from_pretrained(folder).score.weight.detach().numpy()
    write_table()
    trial = exported(config_of(folder, CLASSIFIER))
    assert read_description(trial.inputs.data.converted)["classes"] == ["yes", "maybe", "no"]
    assert everything_in(trial.inputs.data.train)["labels"].tolist() == [names.index(x.upper()) for _, x in ROWS]
    np.testing.assert_array_equal(exported_weights(trial)["score.weight"], head)

    # Where the conversion cannot know them, the head's outputs follow the data instead.
    other = exported(config_of(folder, CLASSIFIER), {"data.tokenizer": save_model("gpt2")})
    np.testing.assert_array_equal(exported_weights(other)["score.weight"], head[[1, 2, 0]])
    write_table(rows=[("a", 0, 1, 1), ("b", 1, 0, 0)], header=["text", "no", "maybe", "yes"])
    tags = exported(config_of(folder, CLASSIFIER), {"data.label": ["no", "maybe", "yes"], "loss": "bce_with_logits"})
    np.testing.assert_array_equal(exported_weights(tags)["score.weight"], head[::-1])


def test_a_head_that_is_lost_for_want_of_a_class_gets_a_warning(caplog):
    save_model("bert", AutoModelForSequenceClassification, id2label=dict(enumerate(["yes", "maybe", "no"])))
    write_table(rows=ROWS[:2])
    exported(config_of("bert", CLASSIFIER))
    assert "gets a new head. To keep its own, add training samples of maybe." in caplog.text


def assert_follows_documents_alone(trial, documents):
    model = AutoModelForCausalLM.from_pretrained(trial.settings.model.huggingface, attn_implementation="eager")
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(trial.settings.num_updates):
        optimizer.zero_grad()
        (loss := loss_of(model, documents)).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "executor"),
    [("gpt2", NO_DROPOUT["gpt2"], "torch"), ("mistral", {"sliding_window": 3}, "onnxruntime")],
)
def test_separate_documents_train_as_each_does_alone(kind, settings, executor):
    tokenizer = AutoTokenizer.from_pretrained(save_chat_model(kind=kind, **settings))
    config = chat_config(train=write_rows({"text": text} for text in TEXTS), context=8, separate_documents=True)
    documents = whole_documents(tokenizer)
    context = sum(len(tokens) for tokens, _ in documents) - 1  # so that none is cut
    trial = trained(
        config, {"data.context": context, "batch_size": 1, "lr_params.initial_lr": 0.1, "executor": executor}
    )
    assert_follows_documents_alone(trial, documents)


@pytest.mark.parametrize("packing", [{}, {"pack": True, "separate_documents": True}])
def test_conversations_train_as_in_transformers_with_fused_attention(packing):
    tokenizer = AutoTokenizer.from_pretrained(save_chat_model())
    options = {"chat_template": template_of("chatml", with_markers=True), "return_assistant_tokens_mask": True}
    encoded = (tokenizer.apply_chat_template(chat, **options) for chat in CHATS)
    documents = [(x["input_ids"], np.where(x["assistant_masks"], x["input_ids"], -100).tolist()) for x in encoded]
    write_chats()
    samples = 2 if packing else len(CHATS)
    trial = trained(chat_config(context=160, **packing), {"batch_size": samples, "lr_params.initial_lr": 0.1})
    assert len(everything_in(trial.inputs.data.train)["labels"]) == samples
    assert_follows_documents_alone(trial, documents)
    for target in ("native", "torch"):
        operators = {node.op_type for node in training_graph(trial, target).graph.node}
        assert any(each.endswith("AttentionGrad") for each in operators) and "SoftmaxGrad_13" not in operators


def test_a_model_that_cannot_keep_documents_apart_is_refused():
    config = chat_config(train=write_rows({"text": text} for text in TEXTS), context=16, separate_documents=True)
    save_chat_model(kind="gpt_neo", attention_types=[[["global"], 1]], num_layers=1)
    assert exported(config)
    save_chat_model(kind="mamba")
    with pytest.raises(UserError, match="a document would still depend on those before it"):
        exported(config)
    gpt = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 16, "layers": 1}}
    with pytest.raises(UserError, match="needs a model that takes 'position_ids'"):
        trained(config, gpt | {"data.tokenizer": "chatty", "data.pack": True})
