import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from ortsweep.cli import main
from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.jobs import compile as artifacts
from support import project
from support.chats import chat_config, save_chat_model, turns, write_chats
from support.project import MLP, write_shards


@pytest.fixture
def check(workdir, capsys, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch")))  # made on its first import
    project.write_data()
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(workdir / "scratch"))

    def run(config, *arguments):
        Path("my.yaml").write_bytes(config if isinstance(config, bytes) else yaml.safe_dump(config).encode())
        before = set(Path().rglob("*"))
        status = main(["check", "my.yaml", *arguments])
        assert set(Path().rglob("*")) == before
        return status, *capsys.readouterr()

    return run


def test_a_sweep_is_compiled_once_for_each_set_of_artifacts(check, monkeypatch):
    built = []
    build = artifacts.build_artifacts
    monkeypatch.setattr(artifacts, "build_artifacts", lambda trial, **rest: built.append(trial) or build(trial, **rest))
    grid = {"lr_params.initial_lr": [0.1, 0.2], "weights_not_to_train": [[], ["1.*"]]}
    status, out, err = check(MLP | {"sweep": {"grid": grid}, "checkpoint_period": 2})
    assert (status, len(built)) == (0, 2), err
    assert "Trained  75 weights in 4 tensors" in out
    assert "Frozen   48 weights in 2 tensors: 1.weight, 1.bias" in out
    assert "Train    40 samples" in out
    assert out.endswith("my.yaml is ready to train 4 trials.\n")
    assert err == "WARNING: `checkpoint_period: 2` has no effect without `checkpoints_dir`.\n"


def test_overrides_are_read_as_snakemake_reads_them(check):
    config = MLP | {"sweep": {"grid": {"seed": [1, 2]}}}
    status, out, _ = check(config, "--config", "seed=3", "model={args: {hidden: [2]}}")
    assert status == 0
    assert "Trained  21 weights" in out
    assert out.endswith("train 1 trial.\n")
    assert "'lr_params={initial_lr: 0.1}'" in check(config, "--config", "lr_params.initial_lr=1")[2]


def test_a_bad_label_in_any_trials_test_shards_is_found(check):
    samples = project.classes(5)
    samples["labels"][4] = 3
    write_shards("other", **samples)
    trials = [{"lr_params.initial_lr": 0.1}, {"test_data_dir": "other"}]
    status, _, err = check(MLP | {"sweep": {"trials": trials}})
    assert status == 1
    assert err.startswith("ERROR: other: 'labels' holds 3 in sample 4")


PARENT = MLP | {"output_dir": "earlier", "weights_not_to_train": ["1.*"]}


def damage(parent):
    (parent.paths.checkpoints / "checkpoint_6/rank0.safetensors").write_bytes(b"cut short")


def remove_artifacts(parent):
    shutil.rmtree(parent.inputs.artifacts)


@pytest.mark.parametrize(
    ("change", "harm", "expected"),
    [
        ({"num_updates": 5}, None, "is at update 6, past this trial's 5"),
        ({"num_updates": None, "num_epochs": 1}, None, "is at update 6, past this trial's 5"),
        ({"num_updates": None, "num_train_steps": 8, "gradient_accumulation_steps": 2}, None, "past this trial's 4"),
        ({"lr_params": {"start_update": 7, "warmup_mode": "Linear"}}, None, "is at update 6, before"),
        ({"model.args.hidden": [4]}, None, r"has no '[14]\.\w+' of shape"),
        ({}, damage, "rank0.safetensors does not match its checksum"),
        ({"seed": 1}, remove_artifacts, "refers to the frozen weights"),
        (
            {"num_updates": None, "num_epochs": 2, "lr_params": {"warmup_mode": "Linear", "warmup_updates": 11}},
            None,
            "is more than the 10 updates",
        ),
        ({"optimizer.groups": [{"weights": ["1.*"], "lr_scale": 2}]}, None, "only weights that are not trained"),
    ],
)
def test_a_start_that_training_refuses_is_refused_in_the_same_words(check, change, harm, expected):
    parent = project.run(base=PARENT)
    start = {"checkpoint_to_load_path": str(parent.paths.checkpoints / "checkpoint_6"), "output_dir": "results"}
    config = keys.overridden(PARENT | start | {"num_updates": 8}, change)
    if harm:
        harm(parent)
    status, _, err = check(config)
    with pytest.raises(UserError, match=expected) as refusal:
        project.run(base=config)
    assert (status, err) == (1, f"ERROR: {refusal.value}\n")


def test_each_trials_start_is_checked_unless_it_has_state_of_its_own(check):
    parent = project.run(base=PARENT)
    config = MLP | {"checkpoint_to_load_path": str(parent.paths.checkpoints / "checkpoint_6"), "num_updates": 8}
    assert check(config | {"training_optimizer_name": "Adam"})[0] == 0
    assert "past this trial's 5" in check(config | {"sweep": {"grid": {"num_updates": [8, 5, 9]}}})[2]
    trial = project.run(base=config)
    shutil.rmtree(parent.folder)
    assert check(config)[0] == 0
    (trial.folder / "provenance.json").unlink()
    assert check(config)[0] == 0
    shutil.rmtree(trial.paths.checkpoints / "checkpoint_8")
    assert "is not a whole checkpoint" in check(config)[2]


def test_an_earlier_download_is_used_and_the_conversions_warnings_are_shown(check):
    content = b"x,label\n1,cat\n2,Cat\n"
    checksum = hashlib.sha256(content).hexdigest()
    Path("results/downloads").mkdir(parents=True)
    Path("results/downloads", checksum).write_bytes(content)
    data = {"train": "http://127.0.0.1:9/a.csv", "sha256": checksum, "test_fraction": 0}
    status, out, err = check(MLP | {"train_data_dir": None, "test_data_dir": None, "data": data})
    assert status == 0
    assert "Classes  Cat, cat" in out
    assert "WARNING: 'Cat' and 'cat' are two classes" in err


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (b"seed: 1\nmodel:\n\tfactory: a\n", "my.yaml, line 3 has a tab"),
        (b"seed: 1\nmodel: {factory: a\nloss: mse\n", "my.yaml, line 3 is not valid YAML"),
        (b"seed: 1\nweights_to_train: *.bias\n", "a value that starts with *"),
        (b"seed: 1\nseed: 2\n", "my.yaml: `seed` is set twice"),
        (b"seed: 1\nmodel: {{a}}\n", "my.yaml, line 2 is not valid YAML"),
        (b"model_name: 2024-13-01\n", "Put it in quotes"),
        ("seed: 1\n# café\n".encode("cp1252"), "my.yaml, line 2 is not UTF-8"),
        ("seed: 1\n".encode("utf-16"), "my.yaml, line 1 is not UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "my.yaml, line 1 holds a control character"),
        (b"", "my.yaml holds no settings"),
        (b'{\n\t"sead": 1\n}', "Did you mean 'seed'?"),
        (MLP | {"sweep": {"grid": {"batch_size": [8, 0]}}}, "In the sweep's point `batch_size: 0`"),
        (MLP | {"sweep": {"grid": {"weights_to_train": ["2.x", "1.*"]}}}, "(In the trial sgd-lr0.01-b8-"),
    ],
)
def test_a_mistake_is_one_line(check, config, expected):
    status, _, err = check(config)
    assert (status, err.count("\n")) == (1, 1)
    assert expected in err


def test_an_unexpected_failure_has_a_traceback_only_on_request(check, monkeypatch):
    monkeypatch.setattr("ortsweep.jobs.export.export", lambda trial: 1 / 0)
    status, out, err = check(MLP)
    assert (status, out) == (1, "")
    assert err.startswith("ERROR: The check command failed unexpectedly with ZeroDivisionError")
    assert "Traceback" in check(MLP, "--verbose")[1]


def test_without_the_compiler_the_message_says_how_to_install_it(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = check(MLP)
    assert status == 1
    assert "Install it in place of this onnxruntime" in err


def test_a_missing_file_is_reported_before_anything_heavy_is_imported(workdir):
    program = (
        "import sys; from ortsweep.cli import main; status = main(['check', 'absent.yaml']); "
        "print(*sys.modules.keys() & {'torch', 'numpy', 'onnx', 'onnxruntime', 'snakemake'}); sys.exit(status)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "\n")
    assert done.stderr == "ERROR: absent.yaml cannot be read: No such file or directory. Correct the path.\n"


def test_the_predicted_memory_is_printed_and_held_against_a_site(check):
    config = MLP | {"model": {"factory": "support.factories:Wasteful"}, "global_batch_size": 1000}
    config |= {"sweep": {"grid": {"batch_size": [10, 1000]}}}
    Path("site.yaml").write_text("cpus_per_node: 4\nmemory_mb_per_node: 4096")
    status, out, _ = check(config, "--site", "site.yaml")
    small, large = re.findall(r"predicted: 0 MB of model state, ([\d.]+ [MG]B) of activations", out)
    assert (status, small[-2:], large[-2:]) == (0, "MB", "GB")
    assert "on one node, and the site's have 4.0 GB. It would fit with `batch_size: " in out
    assert out.endswith("train 1 trial.\n")


@pytest.mark.slow
def test_a_conversation_is_shown_with_its_counted_tokens_marked(check):
    save_chat_model()
    write_chats([turns("Say yes.", "yes", "Again", "no\x1b"), turns("Say " * 99, "yes")])
    model = chat_config()["model"] | {"args": {"max_position_embeddings": 96}}
    status, out, err = check({"model": model, "data": {"train": "chats.jsonl", "test_fraction": 0}})
    assert status == 0
    assert "Chosen   `training_optimizer_name: Adam`, `lr_params.initial_lr: 2e-05`, `global_batch_size: 8`" in out
    assert re.search(r"Context  \d\d tokens, chosen from the data. The limit is 96.", out)
    assert "Chats    2 conversations, of which 1 are truncated and 1 left without an answer" in out
    assert "| Say yes.<|im_end|>\n         | <|im_start|>assistant\n         | [[yes<|im_end|>]]\n" in out
    assert "| [[no\\x1b<|im_end|>]]\n" in out
    assert "1 of the 2 training conversations in chats.jsonl were truncated" in err
