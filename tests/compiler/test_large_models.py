"""The ways in which large models are stored and judged, with the limits lowered so that small ones take them."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from ortsweep.capture.probing import probe
from ortsweep.capture.source import Source
from ortsweep.capture.tracing import trace
from ortsweep.errors import UserError
from ortsweep.guard import judging, verdict
from ortsweep.ir.model_file import hash_graph, write_model
from ortsweep.ir.reading import read_model
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.store import products
from ortsweep.store.programs import load_program
from support import pretrained, project, sweeps

WIDE = {"model.args.hidden": [64, 64]}


@pytest.fixture(autouse=True)
def data(workdir):
    return project.write_data()


@pytest.fixture
def lower_limits(monkeypatch):
    def lower(largest_file=2**31):
        monkeypatch.setattr("ortsweep.ir.model_file.LARGEST_FILE", largest_file)
        for module in ("jobs.export", "compiler.initial_weights"):
            monkeypatch.setattr(f"ortsweep.{module}.SHARED_FROM_BYTES", 0)

    return lower


def test_a_model_is_written_and_hashed_as_protobuf_would():
    path = project.prepare(WIDE).inputs.model
    write_model(model := read_model(path), Path("again.onnx"))
    assert model.ByteSize() < 4 * 64 * 64
    whole = onnx.load(path)
    assert Path("again.onnx").read_bytes() == path.read_bytes() == whole.SerializeToString()
    hash_graph(model.graph, digest := hashlib.sha256())
    assert digest.digest() == hashlib.sha256(whole.graph.SerializeToString()).digest()


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.999])
def test_a_file_that_is_cut_short_is_explained(kept):
    content = project.prepare(WIDE).inputs.model.read_bytes()
    Path("cut.onnx").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(UserError, match=r"cut\.onnx cannot be read as an ONNX model"):
        read_model(Path("cut.onnx"))


@pytest.mark.parametrize("damage", [{"dims": [7]}, {"data_type": 94}])
def test_a_weight_whose_values_do_not_fit_is_explained(damage):
    model = onnx.load(project.prepare(WIDE).inputs.model)
    model.graph.initializer[0].MergeFrom(onnx.TensorProto(**damage))
    Path("bad.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match=f"the values of '{model.graph.initializer[0].name}' do not fit"):
        read_model(Path("bad.onnx"))


def test_external_data_gives_the_same_hash_and_weights_and_loads_in_onnx_and_its_runtime(lower_limits, data):
    small = project.run(WIDE | {"output_dir": "small"})
    lower_limits(largest_file=10_000)
    summarize(plan := sweeps.swept(WIDE))
    (large,) = plan.trials.values()
    assert guard(large).largest_error < 1e-4
    assert load_program(large.inputs.artifacts).hashes == load_program(small.inputs.artifacts).hashes
    assert not (small.folder / "model.onnx.data").exists()
    shutil.move("results/best", "moved")
    for path in (large.folder / "model.onnx", Path("moved/model.onnx")):
        assert path.stat().st_size < 10_000
        assert project.same_bits(project.weights_in(path), project.final_weights(small))
    outputs = [
        onnxruntime.InferenceSession(path).run(None, {"input": data[1]["x"]})[0]
        for path in (small.folder / "model.onnx", "moved/model.onnx")
    ]
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("settings", [{}, {"export_best_weights": True, "evaluation_period": 2}])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_damaged_external_data_is_noticed_and_written_again(lower_limits, damage, settings):
    lower_limits(largest_file=10_000)
    np.savez("a.npz", **project.classes(60))
    converted = {"train_data_dir": None, "test_data_dir": None, "data": {"train": "a.npz", "validation_fraction": 0.2}}
    trial = project.run(WIDE | converted | settings)
    before = project.final_weights(trial)
    damage(trial.folder / "model.onnx.data")
    assert "model.onnx.data" in products.training(trial).fault()
    assert products.evaluation(trial).fault() or damage is Path.unlink
    train(trial)
    assert project.same_bits(project.final_weights(trial), before)


def test_seeds_and_layouts_share_one_copy_of_weights_that_are_in_no_safetensors(lower_limits):
    lower_limits(largest_file=10_000)
    pretrained.write_table()
    config = pretrained.config_of(pretrained.save_model("bert", hidden_size=64), "sequence_classification")
    torch.save(load_file("bert/model.safetensors"), "bert/pytorch_model.bin")
    Path("bert/model.safetensors").unlink()
    trials = [pretrained.exported(config, each) for each in ({}, {"seed": 1}, {"horizontal_parallel_size": 2})]
    for trial in trials:
        build_artifacts(trial)
    files = [x for t in trials for x in (t.inputs.artifacts / "checkpoint.data", Path(f"{t.inputs.model}.data"))]
    assert len({file.stat().st_ino for file in files}) == 1
    assert load_program(trials[0].inputs.artifacts).hashes != load_program(trials[1].inputs.artifacts).hashes

    original = files[0].read_bytes()
    files[0].write_bytes(bytes(len(original)))
    assert all(products.exported_model(trial).fault() for trial in trials)
    assert Path(f"{pretrained.exported(config).inputs.model}.data").read_bytes() == original


def test_a_users_external_data_is_copied_once_and_onnxruntime_training_runs_the_artifacts(lower_limits, data):
    source = project.prepare(WIDE)
    initial = project.weights_in(source.inputs.model)
    onnx.save(onnx.load(source.inputs.model), "mine.onnx", save_as_external_data=True, location="mine.bin")
    lower_limits()
    mine = {"model": None, "model_path": "mine.onnx"}
    one, other = (project.prepare(mine | each).inputs.artifacts for each in ({}, {"weights_not_to_train": ["1.*"]}))
    assert (one / "checkpoint.data").samefile(other / "checkpoint.data")
    assert not (one / "checkpoint.data").samefile("mine.bin")

    api = pytest.importorskip("onnxruntime.training.api")
    state = api.CheckpointState.load_checkpoint(other / "checkpoint")
    assert project.same_bits({name: each.data for name, each in state.parameters}, initial)
    assert {name for name, each in state.parameters if not each.requires_grad} == {"1.weight", "1.bias"}
    x, labels = data[0]["x"], data[0]["labels"]
    api.Module(other / "training_model.onnx", state)(x, labels, np.array(1, np.float32))
    scores = torch.tensor(onnxruntime.InferenceSession("mine.onnx").run(None, {"input": x})[0])
    expected = (scores.softmax(1) - torch.eye(3)[labels]).sum(0)
    np.testing.assert_allclose(state.parameters[list(initial)[-1]].grad, expected, rtol=1e-4)


def test_external_weights_that_are_cut_short_are_explained():
    onnx.save(onnx.load(project.prepare(WIDE).inputs.model), "mine.onnx", save_as_external_data=True, location="w.bin")
    Path("w.bin").write_bytes(Path("w.bin").read_bytes()[:-4])
    with pytest.raises(UserError, match=r"w\.bin does not hold the values of"):
        read_model(Path("mine.onnx"))


@pytest.mark.parametrize("opset", [13, 20])
def test_the_hash_does_not_depend_on_which_weights_are_mapped(monkeypatch, opset):
    torch.onnx.export(torch.nn.Linear(5, 300), (torch.ones(2, 5),), "old.onnx", dynamo=False, opset_version=opset)
    mine = {"model": None, "model_path": "old.onnx"}
    mapped = load_program(project.prepare(mine).inputs.artifacts).hashes
    monkeypatch.setattr("ortsweep.ir.hollow.FEWEST_ELEMENTS", 10**9)
    assert load_program(project.prepare(mine).inputs.artifacts).hashes == mapped


@pytest.fixture
def long_texts(monkeypatch):
    """A sharded Llama in bfloat16, and the length of the samples in each comparison of the guard."""
    monkeypatch.setattr("ortsweep.guard.judging.LARGE_BYTES", 0)
    torch.manual_seed(0)
    sizes = pretrained.CONFIGS["llama"] | {"max_position_embeddings": 128, "hidden_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.bfloat16().save_pretrained("llama", max_shard_size="10KB")
    Path("a.txt").write_text(" ".join(np.random.default_rng(0).choice(list("abcdefgh"), 1000)))
    config = pretrained.config_of(pretrained.save_tokenizer("llama"), "causal_lm")
    trial = pretrained.exported(config, {"data.train": "a.txt", "data.context": 100, "data.test_fraction": 0.2})
    build_artifacts(trial)
    lengths = []

    def compare(judge, judged, case, precision, original=verdict.compare):
        lengths.append(case.batch["input_ids"].shape[1])
        return original(judge, judged, case, precision)

    monkeypatch.setattr(verdict, "compare", compare)
    return trial, lengths


def test_a_model_of_long_texts_is_judged_on_short_ones_and_trains_on_long_ones(long_texts):
    trial, lengths = long_texts
    assert guard(trial).largest_error < 1e-3 and lengths == [48, 48]
    trial.freeze()
    train(trial)
    evaluate(trial)
    batch = {name: torch.tensor(x[:3]).long() for name, x in pretrained.everything_in(trial.inputs.data.train).items()}
    logits = transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)(batch["input_ids"]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    assert project.metrics(trial, "loss")[0] == pytest.approx(expected.item(), rel=1e-5)


def test_a_difference_on_short_texts_alone_refuses_nothing_and_one_on_both_does(long_texts, monkeypatch):
    trial, lengths = long_texts

    def differing_up_to(length):
        def build(*arguments, original=judging.build_source):
            source = original(*arguments)
            source.module.register_forward_hook(lambda _, __, y: 2 * y if y.shape[1] <= length else y)
            return source

        monkeypatch.setattr(judging, "build_source", build)

    differing_up_to(48)
    assert guard(trial).difference is None and (lengths[0], lengths[-1]) == (48, 100)
    differing_up_to(100)
    shutil.rmtree("results/verdicts")
    with pytest.raises(UserError, match="the output differs"):
        guard(trial)


def test_a_trace_keeps_no_activation_of_an_earlier_layer():
    kept = []

    class Chain(torch.nn.Linear):
        def forward(self, x):
            results = []
            for _ in range(4):
                x = super().forward(x).tanh()
                results.append(StorageWeakRef(x.untyped_storage()))
            kept[:] = [not each.expired() for each in results]
            return x

    source = Source(Chain(3, 3), {"x": torch.ones(2, 3)})
    trace(source, True, probe(source))
    assert kept == [False, False, False, True]
