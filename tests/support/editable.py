"""A small project whose every input has versions, and can be set to any of them."""

import io
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import yaml
from PIL import Image
from safetensors.numpy import save

from ortsweep.data.shards.pb import ShardWriter
from support.project import table
from support.sweeps import RATE

FACTORY = """\
import safetensors.torch, torch
import parts

def net():
    first = torch.nn.Linear(4, 3)
    first.load_state_dict(safetensors.torch.load_file("first.safetensors"))
    return torch.nn.Sequential(torch.nn.Flatten(), first, parts.Activation(), torch.nn.Linear(3, 2))
"""
METRIC = """\
import scale

def height(outputs, labels):
    return scale.FACTOR * outputs.max()
"""
LOSS = """\
import torch
import power

def focal(logits, labels):
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-losses)) ** power.GAMMA * losses
"""
DIVERGING = ["--config", "training_optimizer_name=Adam", "lr_params={initial_lr: 1e30}", "optimizer={lambda: 1}"]
BROKEN = 9  # the version of the metric's module that cannot be imported
GRAPH = """<ir_version: 10, opset_import: ["": 17]>
net (float[N, 4] x) => (float[N, 2] y) { y = Gemm(x, weight, bias) }"""
MEASURED = ("samples_per_second", "peak_memory_mb")


def _samples(count, seed):
    x = np.random.default_rng(seed).integers(10, 100, (count, 4))
    return x, np.arange(count) % 2


def _table(name, seed):
    rows = (",".join([*(f"0.{each}" for each in x), "uv"[y]]) for x, y in zip(*_samples(24, seed), strict=True))
    return {f"{name}.csv": "\n".join(["a,b,c,d,y", *rows, ""]).encode()}


def _images(name, seed):
    files = {}
    for number, (x, y) in enumerate(zip(*_samples(12, seed), strict=True)):
        Image.fromarray(x.reshape(2, 2).astype(np.uint8)).save(stream := io.BytesIO(), "BMP")
        files[f"{name}/{'uv'[y]}/{number}.bmp"] = stream.getvalue()
    return files


def _written_by(write):
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        return {str(x.relative_to(scratch)): x.read_bytes() for x in Path(scratch).rglob("*") if x.is_file()}


def _shards(name, seed):
    x, y = _samples(24, seed)
    return _written_by(lambda folder: ShardWriter(folder / name).write({"x": np.float32(x / 100), "labels": y}))


def _weights(shape, version):
    values = np.random.default_rng(version).standard_normal(shape).astype(np.float32)
    return {"weight": values, "bias": np.zeros(min(shape), np.float32)}


def _onnx(version):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in _weights((4, 2), version).items())
    options = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 0}
    return _written_by(lambda folder: onnx.save(model, folder / "model.onnx", **options))


def _without_ids(content):
    """A metric's id tells apart the versions that one folder has seen."""
    return re.sub(rb'("height_id"|"metric height"): [^,\n]+', b"", content)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def extensions_in(results):
    """The report's cells for each extension, by heading."""
    found = re.search(r'id="extensions">(.*?)</table>', (results / "report.html").read_text(), re.DOTALL)
    rows = [re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row) for row in found[1].split("</tr>")[:-1]] if found else [[]]
    headings, *rows = ([re.sub("<.*?>", "", cell) for cell in row] for row in rows)
    return [dict(zip(headings, row, strict=True)) for row in rows]


@dataclass
class Project:
    """Two versions of a file have the same size. `data` is table, images or shards, and `model` factory or onnx."""

    folder: Path
    data: str = "table"
    model: str = "factory"
    rates: tuple = (0.1, 0.5)
    seeds: tuple = (0,)
    test_name: str = "test"  # or other_test
    halves: bool = False
    stops: tuple = (0.5,)
    prunes: bool = False
    proposes: bool = False  # then TPE chooses the rates
    measures: bool = False  # with a metric of its own
    has_own_loss: bool = False
    versions: dict = field(default_factory=dict)  # of `inputs`; 0 unless it is here

    @property
    def inputs(self):
        code = ["module"] * (self.model == "factory") + ["metric"] * self.measures + ["loss"] * self.has_own_loss
        return ["train", "test", "weights", *code]

    @property
    def results(self):
        return self.folder / "results"

    def files_of(self, what):
        version, write = self.versions.get(what, 0), {"table": _table, "images": _images, "shards": _shards}[self.data]
        if what == "train":
            return write("train", version)
        if what == "test":
            return write("test", 10 + version) | write("other_test", 20 + version)
        if what == "metric":
            return {"metric.py": METRIC.encode(), "scale.py": f"FACTOR = 1 / ({BROKEN} - {version})".encode()}
        if what == "loss":
            return {"loss.py": LOSS.encode(), "power.py": f"GAMMA = {version + 1}".encode()}
        if what == "module":
            activation = ["Tanh", "ReLU", "SiLU"][version]
            return {"net.py": FACTORY.encode(), "parts.py": f"from torch.nn import {activation} as Activation".encode()}
        return _onnx(version) if self.model == "onnx" else {"first.safetensors": save(_weights((3, 4), version))}

    def config(self):
        config = {"model_path": "model.onnx"} if self.model == "onnx" else {"model": {"factory": "net.py:net"}}
        if self.data == "shards":
            config |= {"train_data_dir": "train", "test_data_dir": self.test_name}
        else:
            ending = ".csv" * (self.data == "table")
            config["data"] = {"train": f"train{ending}", "test": self.test_name + ending}
        config["sweep"] = {
            "grid": {RATE: list(self.rates)} | ({} if self.seeds == (0,) else {"seed": list(self.seeds)})
        }
        if self.proposes:
            del config["sweep"]["grid"][RATE]
            space = {RATE: {"log_uniform": [0.01, 3]}}
            config["sweep"]["sample"] = {"method": "tpe", "count": 6, "round_size": 2, "space": space}
        if self.has_own_loss:
            config["loss"] = "loss.py:focal"
        if self.measures:
            config["metrics"] = {"height": "metric.py:height"}
        if self.halves:
            config["sweep"] |= {"halving": {"stops": list(self.stops), "keep": 0.5}, "metric": "validation_loss"}
            if self.data == "shards":
                config["validation_data_dir"] = "train"
            else:
                config["data"]["validation_fraction"] = 0.25
        return config | {"batch_size": 4, "num_updates": 4} | ({"retention": {"keep_trials": 1}} if self.prunes else {})

    def write(self, seconds_later=None):
        """Writes the files that differ. With `seconds_later`, each gets its former time plus that."""
        files = {name: content for what in self.inputs for name, content in self.files_of(what).items()}
        for name, content in (files | {"my.yaml": yaml.safe_dump(self.config()).encode()}).items():
            path = self.folder / name
            before = path.stat() if path.exists() else None
            if not before or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                if before and seconds_later is not None:
                    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + seconds_later * 10**9))
        return self

    def edit(self, what, version=1, seconds_later=None):
        self.versions = self.versions | {what: version}
        self.write(seconds_later)

    def copy(self, folder, keeps_times=True):
        shutil.copytree(self.folder, folder, copy_function=shutil.copy2 if keeps_times else shutil.copy)
        return Project(**vars(self) | {"folder": folder})

    def extension_of(self, name):
        """Writes a config that continues a trial for two updates, and returns the arguments that run it alone."""
        config = yaml.safe_load((self.results / "trials" / name / "config.yaml").read_text())
        config |= {"num_updates": 6, "num_train_steps": None}
        config |= {"checkpoint_to_load_path": f"results/trials/{name}/checkpoints/checkpoint_4"}
        (self.folder / "longer.yaml").write_text(yaml.safe_dump(config))
        return "--configfile", "longer.yaml", "--until", "evaluate"

    def summary(self):
        return [{k: v for k, v in row.items() if k not in MEASURED} for row in table(self.results / "summary.csv")]

    def outcome(self):
        """All that two runs of the same project must agree in."""
        rows = self.summary()
        names = ["model.onnx", "evaluation.json", "dataset.json", "config.yaml"]
        files = [f"best/{name}" for name in names]
        for row in rows:
            own = (
                ["stops/model.onnx", f"stops/{self.stops[0]}.json"]
                if row["status"] == "stopped"
                else [*names, "training.json"]
            )
            files += [f"trials/{row['trial']}/{name}" for name in own]
        paths = {name: self.results / name for name in files}
        found = {name: _without_ids(path.read_bytes()) if path.exists() else None for name, path in paths.items()}
        losses = {x["trial"]: table(self.results / "trials" / x["trial"] / "metrics.csv") for x in rows}
        return found | {"summary": rows} | {name: [x["loss"] for x in each] for name, each in losses.items()}
