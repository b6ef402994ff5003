"""Training without the padding gives the weights that training with all of it gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ortsweep.cli import main
from ortsweep.cli.reproduce import reproduce
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from ortsweep.training.shaping import SIZES
from ortsweep.training.stage_runner import StageRunner
from support import pretrained, project
from support.fusing import FUSED, Replays, ran_fused, watching_regions
from support.layouts import assert_same_training, layout
from support.project import final_weights, record, same_bits

pytestmark = pytest.mark.slow

CONTEXT = 48
BASE = {"train_data_dir": "train", "test_data_dir": "test", "batch_size": 4, "global_batch_size": 8, "num_updates": 6}
BASE |= {"training_optimizer_name": "SGD", "lr_params": {"initial_lr": 0.1}, "evaluation_period": 3}
TASKS = dict.fromkeys(["gpt2", "llama", "gemma3_text"], "causal_lm")
TASKS |= {"bert": "sequence_classification", "modernbert": "token_classification"}
DROPOUT = {kind: {"attention_dropout": 0.1, "num_key_value_heads": 2} for kind in ("llama", "gemma3_text")}
DROPOUT["modernbert"] = dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout"], 0.1)


def write_texts(has_a_label_for_each_token, has_mask=True, gap=slice(0)):
    for seed, (folder, count) in enumerate([("train", 40), ("test", 13)]):
        random = np.random.default_rng(seed)
        mask = np.arange(CONTEXT) < random.choice([5, 9, 16, 17, 30, 32, 40, CONTEXT], (count, 1))
        tokens, following = random.integers(5, len(pretrained.WORDS), (2, count, CONTEXT))
        mask[-1, gap] = False
        counted = mask & (np.arange(CONTEXT) > 2)
        labels = np.where(counted, following, -100) if has_a_label_for_each_token else np.arange(count) % 3
        project.write_shards(
            folder, input_ids=tokens * mask, labels=labels, **{"attention_mask": mask * 1} if has_mask else {}
        )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("padding")


@pytest.fixture
def config(kind, folders, monkeypatch):
    """Tests of one model share a folder. Its dropout tables count as large, so that the native kernels compute them."""
    monkeypatch.setattr("ortsweep.compiler.frontend.dropout.LARGEST_STORED_TABLE", 1000)
    (folders / kind).mkdir(exist_ok=True)
    monkeypatch.chdir(folders / kind)
    if not Path(kind).exists():
        is_causal = TASKS[kind] == "causal_lm"
        head = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        pretrained.save_model(kind, head, max_position_embeddings=CONTEXT, num_hidden_layers=2, **DROPOUT.get(kind, {}))
        write_texts(kind != "bert", has_mask=kind != "llama")
    return BASE | {"model": {"huggingface": kind, "task": TASKS[kind]}}


@pytest.fixture
def shapes(monkeypatch):
    """The samples, the length and, if they run unpadded, the tokens of the micro-batches that have run."""
    seen, forward = set(), StageRunner.forward

    def watching(runner, values):
        seen.add(tuple(values[SIZES].tolist()))
        forward(runner, values)

    monkeypatch.setattr(StageRunner, "forward", watching)
    monkeypatch.setattr("ortsweep.training.micro_batches._COST_OF_A_RUN_ON_A_CPU", 8)
    return seen


def guarded(config, overrides):
    trial = project.trial_of(overrides, config)
    if not trial.inputs.model.exists():
        pretrained.exported(config, overrides)
    if not trial.inputs.artifacts.exists():
        build_artifacts(trial)
    if trial.settings.skip_padding and not trial.inputs.verdict.exists():
        guard(trial)
    trial.freeze()
    return trial


def finished(trial):
    if not (trial.folder / "evaluation.json").exists():
        train(trial)
        evaluate(trial)
    return trial


def assert_as_with_padding(config, overrides, shapes, of_both=None):
    reference = finished(guarded(config, {"skip_padding": False} | (of_both or {})))
    trial = guarded(config, overrides | (of_both or {}))
    shapes.clear()
    assert_same_training(finished(trial), reference)
    for figure in ("test_loss", "accuracy"):
        found, expected = (record(each, "evaluation.json")[figure] for each in (trial, reference))
        assert found == pytest.approx(expected, rel=1e-5)
    return {length for _, length, _ in shapes}


def assert_ran_unpadded(shapes):
    assert all(0 < tokens <= samples * length for samples, length, tokens in shapes)
    assert sum(tokens for *_, tokens in shapes) < 0.9 * sum(samples * length for samples, length, _ in shapes)


@pytest.mark.usefixtures("executor")
@pytest.mark.parametrize("kind", TASKS)
def test_one_process(config, shapes):
    assert_as_with_padding(config, {}, shapes)
    assert_ran_unpadded(shapes)


@pytest.mark.parametrize("kind", ["gpt2"])
def test_texts_that_must_stay_rows_are_grouped_by_length(config, shapes, monkeypatch):
    monkeypatch.setattr("ortsweep.training.learner.runs_unpadded", lambda verdict: False)
    assert assert_as_with_padding(config, {}, shapes, {"num_updates": 7}) == {16, 32, CONTEXT}
    assert len({samples for samples, *_ in shapes}) > 1 and not any(tokens for *_, tokens in shapes)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gpt2", layout(dp=2, zero=3) | {"batch_size": 2, "recompute_activations": True}),
        ("gpt2", layout(dp=2, tp=2, pp=2, zero=1) | {"executor": "torch"}),
        *((kind, layout(dp=2, tp=2, pp=2)) for kind in ("llama", "gemma3_text", "bert", "modernbert")),
        ("llama", layout(dp=2, tp=2, pp=2) | {"executor": "torch"}),
        ("bert", layout(dp=2, overlap=True)),
    ],
)
def test_other_layouts(config, overrides, shapes):
    assert_as_with_padding(config, overrides, shapes)
    assert_ran_unpadded(shapes)


@pytest.mark.parametrize("kind", ["llama"])
def test_adapters_with_dropout(config, shapes):
    assert_as_with_padding(config, {}, shapes, {"lora": {"rank": 2, "dropout": 0.2}})
    assert_ran_unpadded(shapes)


@pytest.mark.parametrize("kind", ["bert"])
def test_replicas_that_step_alone_keep_their_own_samples(config, shapes):
    alone = layout(dp=2, auto_sync_gradients=False, sync_period=3)
    assert_as_with_padding(config, {}, shapes, alone)
    assert_ran_unpadded(shapes)


@pytest.mark.parametrize("kind", ["gpt2"])
def test_a_resume_gives_the_same_bits(config, shapes):
    longer = {"num_updates": 5, "training_optimizer_name": "Adam", "checkpoints_dir": "saved", "checkpoint_period": 2}
    expected = final_weights(finished(trial := guarded(config, longer)))
    for folder in (trial.folder, Path("saved")):
        folder.rename(f"{folder}.first")
    project.crash_at(guarded(config, longer), 4)
    assert same_bits(final_weights(finished(trial)), expected) and len(shapes) > 2


@pytest.mark.parametrize(
    ("kind", "overrides", "of_both"),
    [
        ("bert", {}, {}),
        ("gemma3_text", {"recompute_activations": True, "batch_size": 1}, {"lora": {"rank": 2, "dropout": 0.2}}),
        ("llama", layout(dp=2, tp=2, pp=2, zero=2), {}),
        ("bert", layout(dp=2, zero=3) | {"recompute_activations": True}, {}),
    ],
)
def test_fused_regions_and_replays(config, overrides, of_both, shapes):
    with watching_regions(with_inductor=False) as regions, Replays().in_use() as replays:
        assert_as_with_padding(config, FUSED | overrides, shapes, of_both)
        assert ran_fused(regions)
    assert any(0 < tokens < samples * length for samples, length, tokens in shapes)
    if "data_parallel_size" not in overrides:
        assert replays.replayed > replays.recorded > 1
        assert all(length == CONTEXT and tokens % 16 == 0 for _, length, tokens in shapes)


@pytest.mark.parametrize("kind", ["gpt2"])
def test_fused_regions_and_replays_on_rows(config, shapes, monkeypatch):
    monkeypatch.setattr("ortsweep.training.learner.runs_unpadded", lambda verdict: False)
    with watching_regions(with_inductor=False) as regions, Replays().in_use() as replays:
        assert len(assert_as_with_padding(config, FUSED, shapes, {"num_updates": 8})) > 1
        assert ran_fused(regions)
    assert replays.replayed > replays.recorded


@pytest.mark.parametrize("kind", ["gemma3_text"])
def test_inductors_kernels_give_the_same_weights_and_resume_exactly(config, shapes):
    adapted = {"lora": {"rank": 2}, "checkpoints_dir": "compiled", "checkpoint_period": 2}
    with watching_regions(with_inductor=True) as regions, Replays().in_use():
        assert_as_with_padding(config, FUSED, shapes, adapted)
        assert ran_fused(regions)
    expected = final_weights(trial := guarded(config, FUSED | adapted))
    for folder in (trial.folder, Path("compiled")):
        folder.rename(f"{folder}.first")
    with Replays().in_use():
        with watching_regions(with_inductor=True):
            project.crash_at(guarded(config, FUSED | adapted), 4)
        with watching_regions(with_inductor=True) as regions:  # which meet other sizes first
            assert same_bits(final_weights(finished(trial)), expected)
            assert ran_fused(regions)


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize("gap", [slice(0, 2), slice(3, 4), slice(0, 0)], ids=["left", "inside", "none"])
def test_torchs_attention_takes_rows_only_if_the_masks_have_gaps(gap, shapes):
    pretrained.save_model("bert", max_position_embeddings=CONTEXT)
    write_texts(False, gap=gap)
    config = BASE | {"model": {"huggingface": "bert", "task": TASKS["bert"]}, "executor": "torch"}
    assert_as_with_padding(config, {}, shapes)
    assert_ran_unpadded(shapes)
    artifacts = guarded(config, {}).inputs.artifacts
    graph = Targets(artifacts, load_program(artifacts)).training("torch", is_unpadded=True).graph
    assert any(node.op_type == "TextAttention" for node in graph.node) == (gap.start == gap.stop)


class SeeingTheStart(torch.nn.Module):
    """Its mask follows from `attention_mask` alone, and hides nothing of a short text."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = (
            torch.nn.Embedding(len(pretrained.WORDS), 8),
            torch.nn.Linear(8, len(pretrained.WORDS)),
        )
        self.projections = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, input_ids, attention_mask):
        x, is_seen = self.embedding(input_ids), (attention_mask.cumsum(1) <= 28) & (attention_mask == 1)
        q, k, v = (each(x).unflatten(2, (2, 4)).transpose(1, 2) for each in self.projections)
        weights = (q @ k.transpose(2, 3)).masked_fill(~is_seen[:, None, None, :], -1e9).softmax(-1)
        return self.head(x + (weights @ v).transpose(1, 2).flatten(2))


@pytest.mark.usefixtures("workdir")
def test_a_mask_that_counts_the_tokens_is_not_taken_for_padding(shapes):
    write_texts(True)
    assert_as_with_padding(BASE | {"model": {"factory": f"{__file__}:SeeingTheStart"}, "executor": "torch"}, {}, shapes)
    assert_ran_unpadded(shapes)


class Pooling(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.embedding, self.head = how, torch.nn.Embedding(len(pretrained.WORDS), 8), torch.nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        x, mask = self.embedding(input_ids), attention_mask[..., None]
        pooled = (x * mask).mean(1) if self.how == "with the padding" else (x * mask).sum(1) / mask.sum(1)
        return self.head(pooled - 0.5 * pooled.mean(0) if self.how == "over the batch" else pooled)


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize("how", ["with the padding", "over the batch"])
def test_a_model_that_would_train_otherwise_keeps_its_padding(how, shapes, caplog):
    write_texts(False)
    config = BASE | {"model": {"factory": f"{__file__}:Pooling", "args": {"how": how}}}
    guard(guarded(config, {"skip_padding": False}))  # whose verdict sets the size of held-out batches
    assert assert_as_with_padding(config, {}, shapes) == {CONTEXT}
    assert "Every sample runs with all of its padding" in caplog.text


@pytest.mark.usefixtures("workdir")
def test_a_check_and_a_reproduction_skip_the_padding_too(shapes, capsys):
    write_texts(False)
    config = BASE | {"model": {"factory": f"{__file__}:Pooling", "args": {"how": "masked"}}}
    Path("my.yaml").write_text(json.dumps(config))
    assert main(["check", "my.yaml"]) == 0
    assert "Padding  skipped: texts run unpadded" in "".join(capsys.readouterr())
    trial = finished(guarded(config, {}))
    assert len(shapes) > 2 and reproduce(trial.folder, None, 1)


@pytest.mark.usefixtures("workdir")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("axes", [{0: "batch", 1: "text"}, {0: "batch"}])
def test_an_onnx_file_skips_padding_if_it_takes_any_length(axes, shapes):
    write_texts(False)
    names, example = ["input_ids", "attention_mask"], torch.ones(2, CONTEXT, dtype=torch.long)
    options = {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "do_constant_folding": False}
    torch.onnx.export(Pooling("masked"), (example, example), "model.onnx", dynamo=False, **options)
    config = BASE | {"model_path": "model.onnx"}
    assert_as_with_padding(config, {}, shapes)
    assert any(tokens for *_, tokens in shapes) == (1 in axes)


class Neighbourly(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.embedding, self.head = how, torch.nn.Embedding(len(pretrained.WORDS), 8), torch.nn.Linear(8, 3)
        self.first, self.second = (torch.nn.Conv1d(8, 8, 3, padding=1) for _ in range(2))
        self.embedding.weight.data[5:] += 1  # so that the padding seldom has the largest value

    def forward(self, input_ids, attention_mask):
        x, mask = self.embedding(input_ids).transpose(1, 2), attention_mask[:, None]
        if self.how == "convolutions":  # the second reads what the first makes of the padding
            return self.head((self.second(self.first(x * mask).tanh()) * mask).sum(2) / mask.sum(2))
        return self.head((x.masked_fill(mask == 0, -1e9) if self.how == "masked maximum" else x).amax(2))


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize("how", ["convolutions", "masked maximum", "maximum"])
def test_padding_that_shows_only_beside_some_texts_is_kept(how, shapes):
    write_texts(False)
    config = BASE | {"model": {"factory": f"{__file__}:Neighbourly", "args": {"how": how}}}
    assert assert_as_with_padding(config, {}, shapes) == {CONTEXT}


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(len(pretrained.WORDS), 8), torch.nn.Linear(8, 3)

    def forward(self, input_ids):
        x, is_text = self.embedding(input_ids), (input_ids != 0)[..., None]
        return self.head(x + (x * is_text).sum(1, keepdim=True) / is_text.sum(1, keepdim=True))


@pytest.mark.usefixtures("workdir")
def test_tokens_after_the_last_label_stay_if_the_model_reads_them(shapes):
    """The second data takes the verdict of the first, in which every token has a label."""
    config = BASE | {"model": {"factory": f"{__file__}:Tagger"}}
    random = np.random.default_rng(0)
    sizes, tokens = random.choice([5, 9, 16, 30], (40, 1)), random.integers(5, len(pretrained.WORDS), (40, CONTEXT))
    for unlabelled in (0, 2):
        labels = np.where(np.arange(CONTEXT) < sizes - unlabelled, tokens % 3, -100)
        project.write_shards(folder := f"{unlabelled}", input_ids=tokens * (np.arange(CONTEXT) < sizes), labels=labels)
        config |= {"train_data_dir": folder, "test_data_dir": folder}
        assert assert_as_with_padding(config, {}, shapes) == {CONTEXT}


@pytest.mark.usefixtures("workdir", "executor")
def test_a_row_that_is_all_masked(shapes):
    random = np.random.default_rng(0)
    mask = np.arange(CONTEXT) < random.choice([0, 5, 9, 16, 30], (40, 1))
    tokens = random.integers(5, len(pretrained.WORDS), mask.shape)
    for folder in ("train", "test"):
        project.write_shards(folder, input_ids=tokens * mask, attention_mask=mask * 1, labels=np.arange(40) % 3)
    pretrained.save_model("gpt2", max_position_embeddings=CONTEXT, pad_token_id=0)
    assert_as_with_padding(BASE | {"model": {"huggingface": "gpt2", "task": "sequence_classification"}}, {}, shapes)
    assert_ran_unpadded(shapes)
