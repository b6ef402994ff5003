"""Embedding models beside sentence-transformers: the losses, the figures, the vectors and the delivered folders."""

import contextlib
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from ortsweep.cli import main
from ortsweep.data.sentence_files import Pooling
from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from ortsweep.store.compiled import PROGRAM
from ortsweep.sweep.expand import plan_sweep
from ortsweep.tasks.pooling import pooled
from ortsweep.training.stage_runner import StageRunner
from support import project
from support.embedders import EMBEDDING, distinct_texts, save_embedder, write_pairs, write_rows
from support.fusing import FUSED, Replays, ran_fused, watching_regions
from support.layouts import assert_same_training, layout
from support.pretrained import exported, write_table
from support.project import final_weights, metrics, record, table

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = {"query": "a , ", "document": "b . "}
FIGURES = ("test_loss", "recall_at_1", "recall_at_10", "mrr")


def prepared(overrides=None):
    trial = project.trial_of(overrides, EMBEDDING)
    if not trial.inputs.model.exists():
        exported(EMBEDDING, overrides)
    if not (trial.inputs.artifacts / PROGRAM).exists():
        project.build_artifacts(trial)
    trial.freeze()
    if not trial.inputs.verdict.exists():
        assert guard(trial, 1).runs_unpadded
    return trial


def finished(overrides=None):
    train(trial := prepared(overrides))
    evaluate(trial)
    return trial


def loss_of(model, rows, scale=20.0):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    prompts = (model.prompts["query" if name == "anchor" else "document"] for name in columns)
    features = [model.preprocess(texts, prompt=x) for texts, x in zip(columns.values(), prompts, strict=True)]
    return MultipleNegativesRankingLoss(model, scale)(features, None)


def their_losses(rows, scale=20.0):
    model, losses = SentenceTransformer("embedder", device="cpu"), []
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for update in range(20):
        optimizer.zero_grad()
        (loss := loss_of(model, rows[8 * update % 40 :][:8], scale)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses


def predicted(source):
    assert main(["predict", "results/best", source, "--output", "out.csv"]) == 0
    return table("out.csv")


def vectors_in(rows, name="embedding"):
    return np.array([[float(cell) for key, cell in row.items() if key.startswith(f"{name}_")] for row in rows])


class TestBert:
    @pytest.fixture(scope="class")
    def example(self, tmp_path_factory):
        with contextlib.chdir(tmp_path_factory.mktemp("bert")):
            save_embedder(prompts=PROMPTS)
            rows, held_out = write_pairs(negatives=2)
            summarize(plan_sweep((trial := finished()).config))
            yield trial, rows, held_out

    def test_twenty_updates_give_the_same_losses(self, example):
        trial, rows, _ = example
        np.testing.assert_allclose(metrics(trial, "loss"), their_losses(rows), rtol=1e-4)

    def test_a_scale_and_micro_batches_need_no_other_program(self, example):
        first, rows, _ = example
        trial = finished({"batch_size": 2, "loss_args.scale": 5})
        assert (trial.inputs.artifacts, trial.inputs.verdict) == (first.inputs.artifacts, first.inputs.verdict)
        np.testing.assert_allclose(metrics(trial, "loss"), their_losses(rows, scale=5.0), rtol=1e-4)

    def test_fused_regions_and_recorded_graphs_give_the_same_weights(self, example):
        with watching_regions(with_inductor=False) as regions, Replays().in_use() as graphs:
            train(trial := prepared(FUSED | {"executor": "torch", "batch_size": 4}))
        assert ran_fused(regions) and graphs.replayed > 2 * graphs.recorded
        assert_same_training(trial, example[0])

    def test_the_figures_are_those_of_the_delivered_model(self, example):
        trial, _, rows = example
        model, figures = SentenceTransformer("results/best/huggingface"), record(trial, "evaluation.json")
        documents = {text: text for row in rows for name, text in row.items() if name != "anchor"}
        queries, relevant = {x["anchor"]: x["anchor"] for x in rows}, {x["anchor"]: {x["positive"]} for x in rows}
        theirs = InformationRetrievalEvaluator(queries, documents, relevant, mrr_at_k=[72], write_csv=False)(model)
        expected = [loss_of(model, rows).item(), *(theirs[f"cosine_{x}"] for x in ("recall@1", "recall@10", "mrr@72"))]
        assert [figures[name] for name in FIGURES] == pytest.approx(expected, rel=1e-4)
        assert figures["samples"] == 24

    def test_predict_writes_the_same_vectors(self, example, capsys):
        model = SentenceTransformer("results/best/huggingface")
        texts = [*distinct_texts(20, seed=1), "a b " * 15, "c d " * 30]  # longer than in training, and than it takes
        Path("new.txt").write_text("\n".join(texts))
        np.testing.assert_allclose(vectors_in(predicted("new.txt")), model.encode(texts), atol=1e-5)
        assert "1 texts were truncated to the most that the model takes" in capsys.readouterr().err

        write_table("new.csv", [(7, *texts[:2]), (8, "", "a"), (9, *texts[2:4])], ("id", "Query", "positive"))
        first, incomplete, last = predicted("new.csv")
        assert ([x["id"] for x in (first, incomplete, last)], incomplete["positive_0"]) == (["7", "8", "9"], "")
        np.testing.assert_allclose(vectors_in([first, last], "Query"), model.encode_query(texts[:4:2]), atol=1e-5)
        documents = model.encode_document(texts[1:4:2])
        np.testing.assert_allclose(vectors_in([first, last], "positive"), documents, atol=1e-5)

        (row,) = predicted(write_table("new.csv", [texts[:2]], ("text", "context")))
        np.testing.assert_allclose(vectors_in([row], "text"), model.encode(texts[:1]), atol=1e-5)

        assert main(["predict", "results/best", write_table("new.csv", [("a", "b")], ("title", "body"))]) != 0
        assert "has no column 'anchor', 'positive', 'query', 'document' or 'text'" in capsys.readouterr().err

    @pytest.mark.parametrize(("batch_size", "expected"), [(8, 1), (2, 7)])
    def test_one_micro_batch_runs_forward_only_once(self, example, monkeypatch, batch_size, expected):
        calls, forward = Counter(), StageRunner.forward

        def counting(runner, values):
            forward(runner, values)
            calls.update(values.keys() & {"ortsweep/gathered_output"})

        monkeypatch.setattr(StageRunner, "forward", counting)
        train(prepared({"batch_size": batch_size, "num_updates": 1}))
        assert calls.total() == expected


@pytest.mark.slow
def test_a_layout_with_dropout_and_uneven_negatives_gives_the_weights_and_figures_of_one_process(workdir):
    save_embedder(num_hidden_layers=2, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    rows, held_out = write_pairs(negatives=1)
    write_rows("train.jsonl", [row | {"negative_1": None} if at % 3 else row for at, row in enumerate(rows)])
    write_rows("test.jsonl", held_out + held_out[:3])
    common = {"num_updates": 4, "shuffle_data": True, "global_batch_size": 12}
    alone = finished(common | {"batch_size": 12})
    split = finished(common | layout(dp=2, tp=2, pp=2) | {"batch_size": 2, "executor": "torch"})
    assert_same_training(split, alone)
    one, other = ([record(each, "evaluation.json")[name] for name in FIGURES] for each in (split, alone))
    assert one == pytest.approx(other, rel=1e-4)


@pytest.mark.slow
def test_a_decoder_under_lora_in_mixed_precision_resumes_and_loads_in_both_forms(workdir):
    save_embedder("llama", ("lasttoken", "cls", "weightedmean"), normalizes=False)
    rows, _ = write_pairs()
    settings = {"lora.rank": 2, "batch_size": 4, "num_updates": 4, "use_mixed_precision": True, "loss_scale": 8}
    whole = finished(settings := settings | {"checkpoint_period": 2, "checkpoints_dir": "checkpoints"})
    assert metrics(whole, "loss")[0] == pytest.approx(loss_of(SentenceTransformer("embedder"), rows[:8]).item(), 1e-2)
    expected = final_weights(whole)
    for folder in (whole.folder, "checkpoints"):
        shutil.rmtree(folder)
    train(resumed := project.crash_at(prepared(settings), 4))
    assert project.same_bits(final_weights(resumed), expected)

    evaluate(resumed)
    summarize(plan_sweep(resumed.config))
    Path("new.txt").write_text("\n".join(texts := distinct_texts(6, seed=1)))
    ours = vectors_in(predicted("new.txt"))
    for folder in ("huggingface", "adapter"):
        np.testing.assert_allclose(ours, SentenceTransformer(f"results/best/{folder}").encode(texts), atol=1e-4)
    assert np.abs(ours - SentenceTransformer("embedder").encode(texts)).max() > 1e-2


def test_max_pooling_keeps_its_padding_and_a_plain_model_gets_the_mean(workdir):
    save_embedder(modes="max")
    rows, _ = write_pairs()
    for folder in ("embedder", "plain/bert"):
        trial = exported(EMBEDDING, {"model.huggingface": folder, "num_updates": 1})
        project.build_artifacts(trial)
        assert guard(trial, 1).runs_unpadded == (folder != "embedder")
        trial.freeze()
        train(trial)
        assert metrics(trial, "loss") == pytest.approx([loss_of(SentenceTransformer(folder), rows[:8]).item()], 1e-4)


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_a_pooling_and_its_gradient(mode):
    from sentence_transformers.sentence_transformer.modules import Pooling as Theirs

    tokens = (torch.randn(4, 5, 8, generator=torch.manual_seed(0)) - 2).requires_grad_()
    mask = (torch.arange(5) < torch.tensor([[1], [2], [4], [5]])).long()
    expected = Theirs(8, mode)({"token_embeddings": tokens, "attention_mask": mask})["sentence_embedding"]
    torch.testing.assert_close(ours := pooled(tokens, mask, Pooling((mode,))), expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), tokens) for each in (ours, expected)))


def edited(name, **changes):
    path = Path("embedder", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: SentenceTransformer("embedder").append(Dense(16, 4)).save("embedder"), "has the module Dense"),
        (lambda: edited("1_Pooling/config.json", pooling_mode="median"), "pools by 'median'"),
        (lambda: edited("1_Pooling/config.json", include_prompt=False), "leaves its prompts out of the pooling"),
        (lambda: shutil.rmtree("embedder/1_Pooling"), "has no pooling in 1_Pooling/config.json"),
        (lambda: edited("config_sentence_transformers.json", truncate_dim=4), "sets `truncate_dim`"),
        (lambda: Path("embedder/modules.json").write_text("[{"), "has a damaged modules.json"),
        (lambda: edited("config.json", is_encoder_decoder=True), "has an encoder and a decoder"),
    ],
)
def test_a_model_that_would_give_other_vectors_is_refused(workdir, change, message):
    save_embedder(prompts=PROMPTS)
    write_pairs()
    change()
    with pytest.raises(UserError, match=message):
        exported(EMBEDDING)


def test_another_tokenizer_does_not_lose_the_prompts(workdir):
    save_embedder(prompts=PROMPTS)
    write_pairs()
    with pytest.raises(UserError, match="they are read from the tokenizer"):
        exported(EMBEDDING, {"data.tokenizer": "plain/bert"})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"metrics": {"own": "own.py:figure"}}, "cannot be measured with `loss: contrastive`"),
        ({"loss": "mse"}, "Use contrastive"),
        ({"sweep": {"grid": {"global_batch_size": [8, 16]}, "metric": "train_loss"}}, "cannot be compared"),
        ({"sweep": {"grid": {"loss_args.scale": [10, 20]}}}, "such as recall_at_1"),
    ],
)
def test_settings_that_do_not_fit_are_refused(workdir, mistake, message):
    write_pairs()
    with pytest.raises(UserError, match=message):
        plan_sweep(EMBEDDING | mistake)
