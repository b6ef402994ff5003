"""A sweep under LoRA: what lies on the disk, and the features that read a trial's weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from ortsweep.cli import main
from ortsweep.cli.extend import extension_of
from ortsweep.config import keys
from ortsweep.ir.program import CHECKPOINT_DATA, INFERENCE_MODEL
from ortsweep.jobs.guard import guard
from ortsweep.jobs.prune_sweep import prune_sweep
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from support import project
from support.project import exported_weights, final_weights, run, same_bits, trial_of, updates_in, weights_in
from support.sweeps import RATE, results_of, swept
from support.workflow import ROOT, jobs, snakemake

LORA = {"model.args.hidden": [64, 32], "lora": {"alpha": 4}, RATE: 0.3}
RANKS = {"grid": {"lora.rank": [1, 8]}}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def assert_is_merged(model, trial, adapters):
    base, found, trained = exported_weights(trial), weights_in(model), weights_in(adapters)
    for layer in "14":
        change = trained[f"{layer}.lora_B.weight"] @ trained[f"{layer}.lora_A.weight"] * 4 / trial.settings.lora.rank
        assert change.any()
        np.testing.assert_allclose(found.pop(f"{layer}.weight"), base.pop(f"{layer}.weight") + change, atol=1e-7)
    assert same_bits(found, base)


def test_lora_at_its_defaults_is_another_trial_than_none():
    plain, default, spelt_out = (trial_of(each) for each in ({"lora": None}, {"lora": {}}, {"lora.rank": 8}))
    assert default.name == spelt_out.name != plain.name == trial_of().name
    assert "-lora8-" in default.name and default.inputs.artifacts != plain.inputs.artifacts


def test_ranks_share_the_base_and_only_the_winner_has_a_whole_model(monkeypatch):
    for module in ("jobs.export", "compiler.initial_weights"):
        monkeypatch.setattr(f"ortsweep.{module}.SHARED_FROM_BYTES", 0)
    summarize(plan := swept(LORA | {"sweep": RANKS, "retention.keep_trials": 1}))
    prune_sweep(plan)
    winner, loser = (each.trial for each in results_of(plan))
    assert all((each.inputs.artifacts / CHECKPOINT_DATA).samefile(winner.inputs.model) for each in (winner, loser))
    assert not list(Path("results/trials").rglob("model.onnx*"))
    assert_is_merged("results/best/model.onnx", winner, winner.paths.weights)

    assert (updates_in(winner.paths.checkpoints), updates_in(loser.paths.checkpoints)) == ([6], [])
    assert main(["export", str(loser.folder)]) == 0
    assert_is_merged(loser.folder / "model.onnx", loser, loser.paths.weights)
    assert plan.product("summary").fault() is None


def test_a_trial_that_halving_stopped_is_exported_until_it_trains_on(capsys):
    stopped = results_of(swept(LORA | {"sweep": RANKS | {"halving": {"stops": [0.5], "keep": 0.5}}}))[1].trial
    assert main(["export", str(stopped.folder)]) == 0
    assert "These are its weights after update 3" in capsys.readouterr().out
    assert_is_merged(stopped.folder / "stops/model.onnx", stopped, stopped.folder / "stops/adapters.onnx")
    train(stopped)
    assert not list(stopped.folder.glob("stops/*.onnx"))


def test_an_export_refuses_what_is_damaged_outdated_or_diverged(capsys):
    def refusal(trial):
        assert main(["export", str(trial.folder)]) == 1
        assert not (trial.folder / "model.onnx").exists()
        return capsys.readouterr().err

    trial = project.prepare(LORA)
    assert "has no trained weights yet" in refusal(trial)
    assert " diverged: the " in refusal(run(LORA | {RATE: 1e30}))
    train(trial)
    for path in (trial.paths.weights, trial.inputs.artifacts / INFERENCE_MODEL):
        path.write_bytes((whole := path.read_bytes())[:-1])
        assert f"{path} was altered or damaged" in refusal(trial)
        path.write_bytes(whole)
    assert main(["export", str(trial.folder)]) == 0

    before = (trial.folder / "model.onnx").read_bytes()
    shutil.rmtree("train")
    project.write_shards("train", **project.classes(40, seed=2))
    project.build(trial)
    assert main(["export", str(trial.folder)]) == 1
    assert "The data or the model changed" in capsys.readouterr().err
    assert (trial.folder / "model.onnx").read_bytes() == before
    train(trial)
    assert not (trial.folder / "model.onnx").exists()


def test_extending_reproducing_and_the_best_weights():
    whole, half = run(LORA), run(LORA | {"num_updates": 3})
    (extension := extension_of(half, 3, {})).freeze()
    train(extension)
    assert same_bits(final_weights(extension), final_weights(whole))
    assert main(["reproduce", str(whole.folder)]) == 0

    choosing = {"validation_data_dir": "test", "evaluation_period": 3, "export_best_weights": True}
    best = project.prepare(LORA | choosing | {"sweep.metric": "validation_loss", "sweep.direction": "max"})
    train(best)
    assert same_bits(final_weights(best), final_weights(half))


@pytest.mark.slow
def test_snakemake_merges_on_demand_and_tells_the_two_kinds_of_trial_apart(workdir):
    config = keys.overridden(project.MLP, LORA)
    Path("my.yaml").write_text(yaml.safe_dump(config | {"sweep": {"trials": [{}, {"lora": None}]}}))
    guard(adapted := project.prepare(base=config))
    train(adapted)
    model = adapted.folder / "model.onnx"
    assert "merge" in jobs(snakemake(workdir, "--", model))
    assert_is_merged(model, adapted, adapted.paths.weights)

    adapted.paths.weights.unlink()
    due = jobs(snakemake(workdir, "--dry-run", "--", model, trial_of({"lora": None}, config).paths.weights))
    assert [job for job in due if job.startswith(("merge", "train"))] == ["merge", "train", "train_adapters"]

    Path("Outer.smk").write_text(
        f'module sweep:\n    snakefile: "{ROOT}/Snakefile"\n    config: config\nuse rule * from sweep as sweep_*\n'
    )
    due = jobs(snakemake(workdir, "--dry-run", snakefile=workdir / "Outer.smk"))
    assert [job for job in due if "train" in job or "merge" in job] == ["sweep_train", "sweep_train_adapters"]
