"""Makes project.tar.xz, ids.json and keys.json with the released code:

    python tests/released/make_fixtures.py CHECKOUT_OF_cdd72c6

They stand for what users have on disk. A test that fails on them is mended in the code, never by making them anew with
later code. After adding to cases.yaml, pass --ids-only.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import cases
import numpy as np
import onnx
import yaml

HERE = Path(__file__).resolve().parent
LONG_AGO = 1_600_000_000

# Python's generator gives the same weights on every processor. torch's does not.
FACTORY = """import random

import torch


def make(input_shape, num_outputs):
    model = torch.nn.Sequential(torch.nn.Linear(*input_shape, 8), torch.nn.Tanh(), torch.nn.Linear(8, num_outputs))
    draw = random.Random(0).random
    for weight in model.parameters():
        weight.data = torch.tensor([draw() - 0.5 for _ in range(weight.numel())]).view_as(weight)
    return model
"""
GRAPH = """<ir_version: 8, opset_import: ["": 17]>
mlp (float[batch, 4] features) => (float[batch, 3] logits) {
    hidden = Gemm(features, w1, b1)
    active = Tanh(hidden)
    logits = Gemm(active, w2, b2)
}"""
# The release's own training, which gets SIGKILL once it has logged update 11.
KILLED_TRAINING = """import os, signal, sys
from ortsweep.config.trial import Trial
from ortsweep.training import records
from ortsweep.training.trial import train

def append_row(path, row, append=records.append_row):
    append(path, row)
    if row["update"] == 11:
        os.kill(os.getpid(), signal.SIGKILL)

records.append_row = append_row
train(Trial.load(sys.argv[1]))
"""

COMMON = {
    "data": {"train": "samples.csv", "label": "kind", "validation_fraction": 0.2, "standardize": True},
    "global_batch_size": 8,
    "num_updates": 16,
    "training_optimizer_name": "Lamb",
    "lr_params": {"initial_lr": 0.05, "warmup_mode": "Cosine", "warmup_ratio": 0.25},
    "evaluation_period": 4,
}
TOO_SLOW = {"lr_params.initial_lr": 1e-5}
CONFIGS = {
    # It ends with a winner, a trial whose checkpoints are pruned, and one that is stopped.
    "finished": COMMON
    | {
        "output_dir": "finished",
        "retention": {"keep_trials": 1},
        "sweep": {
            "trials": [
                {"model_path": "model.onnx", "training_optimizer_name": "Adam", "export_best_weights": True},
                {"model.factory": "model.py:make"},
                {"model_path": "model.onnx"} | TOO_SLOW,
            ],
            "halving": {"stops": [0.5], "keep": 0.6},
        },
    },
    "search": COMMON
    | {
        "output_dir": "search",
        "model_path": "model.onnx",
        "checkpoints_dir": "search/checkpoints",
        "checkpoint_period": 5,
        "sharding": {"communication_backend": "gloo"},
        "sweep": {
            "trials": [
                {},
                {"data_parallel_size": 2, "deepspeed_zero.stage": 2},
                {"horizontal_parallel_size": 2},
                TOO_SLOW,
            ],
            "halving": {"stops": [0.5], "keep": 0.75},
        },
    },
    # Only for dry runs, which show where downloads go.
    "remote": {
        "model": {"huggingface": "someone/model@v2", "task": "sequence_classification"},
        "data": {"train": "https://example.invalid/train.csv", "sha256": hashlib.sha256().hexdigest()},
        "batch_size": 8,
        "num_updates": 4,
    },
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def defaults_in(schema, section, prefix=""):
    for name, field in section["properties"].items():
        if references := [each["$ref"] for each in (field, *field.get("anyOf", [])) if "$ref" in each]:
            yield from defaults_in(schema, schema["$defs"][references[0].rpartition("/")[2]], f"{prefix}{name}.")
        else:
            yield prefix + name, field.get("default")


def ids_of(config):
    """A line for each trial: its name, its data folder, its model and its artifacts folder. In the release's terms."""
    from ortsweep.config.sweep import plan_sweep

    trials = plan_sweep(config).trials.values()
    return sorted(f"{trial.name} {trial.data_folder} {trial.model_file} {trial.artifacts_folder}" for trial in trials)


def store_ids(release, folder):
    schema = json.loads((release / "config/schema.json").read_text())
    write_json(HERE / "keys.json", dict(defaults_in(schema, schema)))
    cases.touch_sources(folder)
    with contextlib.chdir(folder):
        write_json(HERE / "ids.json", {label: ids_of(config) for label, config in cases.all_cases().items()})


def write_sources(folder):
    draw = random.Random(0)
    rows = [[draw.randint(0, 4) + 4 * (row % 3 == column) for column in range(4)] for row in range(66)]
    lines = [",".join(map(str, row)) for row in rows]
    labelled = [f"{line},{('ash', 'elm', 'oak')[row % 3]}" for row, line in enumerate(lines[:60])]
    (folder / "samples.csv").write_text("\n".join(["a,b,c,d,kind", *labelled, ""]))
    (folder / "new.csv").write_text("\n".join(["a,b,c,d", *lines[60:], ""]))
    (folder / "model.py").write_text(FACTORY)
    model = onnx.parser.parse_model(GRAPH)
    for name, shape in {"w1": (4, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}.items():
        values = np.float32([draw.random() - 0.5 for _ in range(np.prod(shape))]).reshape(shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    for name, config in CONFIGS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def make_project(folder, aside):
    """`expected/` gets what the release made of the project later on, in the copy `aside`."""
    from project import EXTENSION, outputs_in, python, snakemake

    write_sources(folder)
    snakemake(folder, "finished.yaml")
    for _ in range(2):  # the first ends once the tensor-parallel layout is compiled
        snakemake(folder, "search.yaml", "--until", "promote")
    assert list(folder.glob("search/search/*/0.5.json"))
    shutil.copytree(folder, aside)
    (one_rank,) = (each for each in folder.glob("search/trials/lamb-lr0.05-*") if each.name.count("-") == 3)
    python(folder, "-c", KILLED_TRAINING, one_rank / "config.yaml", status=-signal.SIGKILL)

    (expected := folder / "expected").mkdir()
    for trial in [*folder.glob("finished/trials/*/model.onnx"), folder / "finished/best/model.onnx"]:
        output = expected / f"{trial.parent.name}.csv"
        python(folder, "-m", "ortsweep.cli", "predict", trial.parent, "new.csv", "--output", output)
    python(folder, HERE / "program.py", expected / "program.json")
    python(folder, "-m", "ortsweep.cli", "init", "initialized")
    write_json(expected / "outputs.json", outputs_in(snakemake(aside, "remote.yaml", "--dry-run")))

    snakemake(aside, "search.yaml")
    before = set(aside.glob("finished/trials/*"))
    (winner,) = {each.parents[1] for each in aside.glob("finished/trials/*/checkpoints/checkpoint_16")}
    python(aside, "-m", "ortsweep.cli", "extend", winner, *EXTENSION)
    (extension,) = set(aside.glob("finished/trials/*")) - before
    for name, trials in {"search": aside.glob("search/trials/*"), "extended": [extension]}.items():
        for trial in trials:
            (expected / name / trial.name).mkdir(parents=True)
            for path in filter(Path.exists, (trial / "model.onnx", trial / "metrics.csv")):
                shutil.copy(path, expected / name / trial.name)
    shutil.copy(aside / "search/summary.csv", expected / "search")


def scrub(folder):
    for bulky in [folder / ".snakemake", *folder.glob("*/logs"), *folder.rglob("__pycache__")]:
        shutil.rmtree(bulky)
    for path in [*folder.glob("*/report.html"), *folder.glob("*/trials/*/attempts/*.log")]:
        path.unlink()
    for path in [*folder.rglob("provenance.json"), *folder.glob("*/trials/*/attempts/*.json")]:
        record, times = json.loads(path.read_text()), path.stat()
        if "hardware" in record:
            record["working_directory"] = "project"
            record["hardware"] |= {"host": "host", "system": "Linux", "processor": "x86_64"}
        else:
            record["host"] = "host"
        write_json(path, record)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    for path in filter(Path.is_file, folder.rglob("*")):
        for word in (str(folder), sys.prefix, socket.gethostname()):
            assert word.encode() not in path.read_bytes(), f"{path} holds {word}"


def pack(folder, destination):
    start = min(path.stat().st_mtime for path in folder.rglob("*"))

    def anonymous(member):
        # The times keep their order, and lie in the past on any clock.
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=member.mtime - start + LONG_AGO, deep=False)

    with tarfile.open(destination, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("--ids-only", action="store_true", help="leave project.tar.xz as it is")
    options = parser.parse_args()
    release = options.release.resolve()
    sys.path.insert(0, str(release / "src"))
    import ortsweep

    if Path(ortsweep.SNAKEFILE).parent != release:
        sys.exit(f"{release} is no checkout of ortsweep.")
    with tempfile.TemporaryDirectory() as temporary:
        store_ids(release, Path(temporary, "ids"))
        if not options.ids_only:
            (folder := Path(temporary, "project")).mkdir()
            make_project(folder, Path(temporary, "aside"))
            scrub(folder)
            pack(folder, HERE / "project.tar.xz")


if __name__ == "__main__":
    main()
