"""A student learns from its teacher as in a plain loop of transformers and torch, and holds no trace of it."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.errors import UserError
from ortsweep.ir.dims import is_fixed
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.stored_tensors import EIGHT_BITS, FOUR_BITS
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.memory.footprint import LOGITS_AT_ONCE
from ortsweep.store import products
from ortsweep.store.programs import load_program
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.layouts import assert_same_training, layout
from support.pretrained import (
    CONFIGS,
    NO_DROPOUT,
    ROWS,
    WORDS,
    compiled,
    everything_in,
    exported,
    save_tokenizer,
    write_table,
)
from support.project import exported_weights, final_weights, load_into, metrics, record

pytestmark = pytest.mark.filterwarnings("ignore")

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
STUDENTS, TEACHERS = 4100, 4160  # rows of their tables
TEMPERATURE, WEIGHT, RATE = 2.0, 0.7, 0.2
CLASSES = ["maybe", "no", "yes"]


def save(folder, kind, head, dtype=torch.float32, **settings):
    torch.manual_seed(len(folder))
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | {"max_position_embeddings": 32} | settings)
    head.from_config(config).to(dtype).save_pretrained(folder)
    return save_tokenizer(folder, like_bert=kind == "bert")


def config_of(task, **data):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[5:13], random.integers(2, 20))) for _ in range(40)]
    rows = list(zip(texts, random.choice(CLASSES, 40), strict=True))
    data |= {"train": write_table("train.csv", rows[:32]), "test": write_table("test.csv", rows[32:]), "context": 24}
    return {
        "model": {"huggingface": "student", "task": task},
        "data": data,
        "loss": "distillation",
        "loss_args": {"teacher": "./large", "temperature": TEMPERATURE, "weight": WEIGHT},
        "batch_size": 4,
        "global_batch_size": 8,
        "num_updates": 20,
        "shuffle_data": False,
        "training_optimizer_name": "SGD",
        "lr_params": {"initial_lr": RATE},
    }


def finished(config, overrides=None):
    trial = compiled(config, overrides)
    verdict = guard(trial)
    assert (verdict.judge, verdict.unchecked, verdict.runs_unpadded) == ("PyTorch", None, True)
    train(trial)
    evaluate(trial)
    return trial


def in_transformers(trial, head, weights):
    return load_into(head.from_config(transformers.AutoConfig.from_pretrained(trial.inputs.blueprint)), weights).eval()


def plain_losses(trial, head, teacher, columns):
    """`columns` are those of the teacher's logits that stand for the student's first classes."""
    student, samples = in_transformers(trial, head, exported_weights(trial)), everything_in(trial.inputs.data.train)
    optimizer, losses = torch.optim.SGD(student.parameters(), RATE), []
    for first in range(0, 8 * trial.settings.num_updates, 8):
        batch = {name: torch.tensor(x[first % 32 :][:8]).long() for name, x in samples.items()}
        labels = batch.pop("labels")
        with torch.no_grad():
            targets = (teacher(**batch).logits[labels != -100][:, columns] / TEMPERATURE).softmax(-1)
        logits = student(**batch).logits[labels != -100]
        logs = (logits / TEMPERATURE).log_softmax(-1)[:, : targets.shape[1]]
        loss = WEIGHT * TEMPERATURE**2 * functional.kl_div(logs, targets, reduction="batchmean")
        loss = loss + (1 - WEIGHT) * functional.cross_entropy(logits, labels[labels != -100])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def of_language(tmp_path_factory):
    """The teacher is of another family, is stored in 16 bits, and has dropout and a larger table."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("language")):
        save("student", "llama", CAUSAL, vocab_size=STUDENTS, num_key_value_heads=2, num_hidden_layers=2)
        save("large", "gpt2", CAUSAL, torch.bfloat16, vocab_size=TEACHERS, hidden_size=32, num_hidden_layers=2)
        config = config_of("causal_lm", text="text", pack=False)
        return folder, config, finished(config)


@pytest.fixture
def language(of_language, monkeypatch):
    monkeypatch.chdir(of_language[0])
    return of_language[1:]


def test_a_language_model_has_the_losses_of_a_plain_loop(language):
    _, trial = language
    expected = plain_losses(trial, CAUSAL, CAUSAL.from_pretrained("large", dtype=torch.float32), slice(STUDENTS))
    np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=1e-4)


def test_test_loss_is_the_students_cross_entropy(language):
    _, trial = language
    samples = {name: torch.tensor(x).long() for name, x in everything_in(trial.inputs.data.test).items()}
    labels = samples.pop("labels")
    logits = in_transformers(trial, CAUSAL, final_weights(trial))(**samples).logits
    expected = functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("target", ["native", "cpu", "torch"])
def test_no_tensor_holds_all_logits(language, target):
    artifacts = language[1].inputs.artifacts
    model = Targets(artifacts, load_program(artifacts)).training(target, is_unpadded=True)
    facts = declared_facts(model)
    shapes = (facts[name].shape for node in model.graph.node for name in node.output if name in facts)
    rows = {x[0] for x in shapes if x[-1:] in [(STUDENTS,), (TEACHERS,)] and not is_fixed(x)}
    kernels = [len(node.input) for node in model.graph.node if node.op_type == "DenseCrossEntropy"]
    assert ([each.factor for each in rows], kernels) == (([], [10]) if target == "torch" else ([1 / 8], []))


def test_the_teacher_stays_in_16_bits_and_out_of_the_results(language):
    _, trial = language
    program, (stage,) = load_program(trial.inputs.artifacts), trial.footprint.stages
    weights = sum(each.numel() for each in CAUSAL.from_pretrained("large").parameters())
    assert 2 * weights <= stage.frozen_bytes < 2.05 * weights
    assert final_weights(trial).keys() >= program.trainable.keys()
    files = [trial.paths.weights, *filter(Path.is_file, trial.paths.checkpoints.rglob("*"))]
    assert len(files) > 2 and not any(b"transformer." in each.read_bytes() for each in files)


def test_the_torch_executor_and_recomputation_give_the_same(language, monkeypatch):
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 40 * STUDENTS)
    config, alone = language
    assert_same_training(finished(config, {"executor": "torch", "recompute_activations": True}), alone)


def test_every_layout_at_once_gives_the_same_weights(language):
    config, alone = language
    trial = finished(config, layout(dp=2, tp=2, pp=2, zero=3) | {"batch_size": 2})
    assert_same_training(trial, alone)
    program = load_program(trial.inputs.artifacts)
    assert program.splits.keys() & program.teacher.keys()
    assert all(program.teacher.keys() & set(stage.untrained) for stage in program.stages)
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(
        record(alone, "evaluation.json")["test_loss"], rel=1e-4
    )


def test_training_resumes_to_the_same_bits(language):
    config, whole = language
    trial = project.trial_of({"checkpoints_dir": "saved", "checkpoint_period": 7}, config)
    expected = final_weights(whole)
    whole.folder.rename("uninterrupted")
    trial.freeze()
    train(project.crash_at(trial, 10))
    evaluate(trial)
    assert project.same_bits(final_weights(trial), expected)


def test_the_arguments_share_a_program_and_no_weight_leaves_cross_entropy(language):
    config, first = language
    trial = finished(config, {"loss_args": {"teacher": "./large", "temperature": 5, "weight": 0}, "num_updates": 1})
    assert (trial.inputs.artifacts, trial.inputs.verdict) == (first.inputs.artifacts, first.inputs.verdict)
    batch = {name: torch.tensor(x[:8]).long() for name, x in everything_in(trial.inputs.data.train).items()}
    labels, student = batch.pop("labels"), CAUSAL.from_pretrained("student")
    expected = functional.cross_entropy(student(**batch).logits.flatten(0, 1), labels.flatten()).item()
    assert metrics(trial, "loss") == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize(
    ("quantization", "form", "executor"), [("nf4", FOUR_BITS, "onnxruntime"), ("fp8", EIGHT_BITS, "torch")]
)
def test_lora_learns_from_a_quantized_teacher_in_mixed_precision(language, quantization, form, executor):
    """The guard compares it with PyTorch, which gets the quantized values."""
    config, exact = language
    changes = {"loss_args": config["loss_args"] | {"teacher_quantization": quantization}, "lora": {"rank": 2}}
    trial = finished(config, changes | {"executor": executor, "use_mixed_precision": True, "num_updates": 2})
    program = load_program(trial.inputs.artifacts)
    assert [program.narrow_forms.get(x) for x in program.teacher if x.endswith("c_fc.weight")] == [form] * 2
    assert metrics(trial, "loss")[0] == pytest.approx(metrics(exact, "loss")[0], rel=0.05)
    assert trial.footprint.stages[0].teacher_bytes < exact.footprint.stages[0].teacher_bytes


def test_a_smaller_table_and_capped_logits_and_an_edit_of_the_teacher(language):
    config, _ = language
    settings = {"vocab_size": 20, "final_logit_softcapping": 2.0}
    changes = {"loss_args": config["loss_args"] | {"teacher": save("small", "gemma3_text", CAUSAL, **settings)}}
    for executor in ("onnxruntime", "torch"):
        trial = finished(config, changes | {"num_updates": 3, "executor": executor})
        expected = plain_losses(trial, CAUSAL, CAUSAL.from_pretrained("small"), slice(None))
        np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=1e-4)

    assert not any(each.fault() for each in products.shared_by(trial))
    hashes = load_program(trial.inputs.artifacts).hashes
    save("small", "gemma3_text", CAUSAL, **settings, initializer_range=0.3)
    assert products.exported_model(trial).fault() and products.artifacts(trial).fault()
    edited = build_artifacts(exported(config, changes)).hashes
    assert [name for name in hashes if hashes[name] != edited[name]] == ["teacher"]


@pytest.fixture
def classifier(workdir):
    save("student", "bert", transformers.AutoModel, **NO_DROPOUT["bert"])
    return config_of("sequence_classification")


def test_a_classifier_has_the_losses_of_a_plain_loop_whatever_the_order_of_classes(classifier):
    save("large", "bert", CLASSIFIER, hidden_size=32, id2label=dict(enumerate(["YES", "maybe", "no"])))
    trial = finished(classifier)
    expected = plain_losses(trial, CLASSIFIER, CLASSIFIER.from_pretrained("large"), [1, 2, 0])
    np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=1e-4)


def test_a_teacher_that_does_not_fit_is_refused(classifier):
    def refusal(head=CLASSIFIER, tokens=None, **settings):
        file = Path(save("large", "bert", head, **settings), "tokenizer.json")
        file.write_text(file.read_text().replace(*tokens) if tokens else file.read_text())
        with pytest.raises(UserError, match=r"loss_args\.teacher") as error:
            exported(classifier)
        return str(error.value)

    named = {"id2label": dict(enumerate(CLASSES))}
    assert "has the classes bad, good" in refusal(id2label={0: "bad", 1: "good"})
    assert "does not name its classes" in refusal(num_labels=3)
    assert "another vocabulary" in refusal(tokens=('"h":', '"z":'), **named)
    assert "has no trained classifier" in refusal(transformers.AutoModel, **named)

    save_tokenizer("student")  # which makes no token types
    write_table(
        "train.csv", [(text, *row) for text, row in zip("abcdef", ROWS, strict=True)], ("first", "text", "label")
    )
    classifier["data"] = {"train": "train.csv", "text": ["first", "text"], "context": 24, "test_fraction": 0}
    assert "Set `data.tokenizer` to the teacher" in refusal(**named)


def test_a_teacher_with_fewer_positions_is_refused_before_it_meets_the_longest_text(classifier):
    """RoBERTa numbers its positions from after the padding token, so 22 of them hold 20 tokens."""
    settings = CONFIGS["bert"] | {"max_position_embeddings": 22, "id2label": dict(enumerate(CLASSES))}
    CLASSIFIER.from_config(transformers.RobertaConfig(**settings)).save_pretrained("large")
    save_tokenizer("large", like_bert=True)
    del classifier["data"]["context"]
    with pytest.raises(UserError, match=r"have 21 tokens, but `loss_args.teacher: ./large` takes 20. Lower `data.c"):
        exported(classifier)


def test_tokens_that_only_the_student_has_added_get_a_warning(workdir, caplog):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save("student", "gpt2", CAUSAL))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained("student")
    save("large", "gpt2", CAUSAL)
    exported(config_of("causal_lm", text="text", pack=False))
    assert "does not know the added tokens '<turn>'" in caplog.text


def test_temperatures_are_not_ranked_by_their_training_losses(workdir):
    config = config_of("causal_lm") | {"sweep": {"grid": {"loss_args.temperature": [1, 2]}, "metric": "train_loss"}}
    for name in ("student", "large"):
        save(name, "gpt2", CAUSAL)
    with pytest.raises(UserError, match="training losses cannot be compared"):
        plan_sweep(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_args": {}}, "needs `loss_args.teacher`"),
        ({"loss_args": {"teacher": "large", "teacher_quantization": "int8"}}, "nf4 or fp8"),
        ({"loss_args": {"teacher": "large", "weight": 1.5}}, "from 0 to 1"),
        ({"model": {"factory": "a.py:b"}}, "needs a student in `model.huggingface`"),
    ],
)
def test_mistakes_in_the_config(workdir, changes, message):
    with pytest.raises(UserError, match=message):
        project.trial_of(None, config_of("causal_lm") | changes)
