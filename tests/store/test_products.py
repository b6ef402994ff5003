"""What the store holds against a result. tests/workflow checks that Snakemake then acts on it."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.jobs.export import export
from ortsweep.store import products
from ortsweep.store.sources import files_of, files_within
from support import project
from support.sweeps import planned

pytestmark = pytest.mark.usefixtures("workdir")

LINEAR = torch.nn.Linear(5, 3)
LOADERS = {
    "torch.load": (lambda path: torch.save(LINEAR.state_dict(), path), "torch.load('{}')"),
    "torch.jit.load": (lambda path: torch.jit.script(LINEAR).save(path), "torch.jit.load('{}')"),
    "numpy": (lambda path: np.zeros(3).tofile(path), "numpy.fromfile('{}')"),
    "runpy": (lambda path: Path(path).write_text("width = 3"), "runpy.run_path('{}')"),
}


def exported(statement, **arguments):
    Path("net.py").write_text(
        f"import numpy, runpy, torch\ndef net(**args):\n    {statement}\n    return torch.nn.Linear(5, 3)\n"
    )
    if not Path("train").exists():
        project.write_data()
    export(trial := project.trial_of({"model": None} | {"model.factory": "net.py:net", "model.args": arguments}))
    product = products.exported_model(trial)
    assert product.fault() is None
    return product


def append_to(path):
    with Path(path).open("ab") as stream:
        stream.write(b"\n")


@pytest.mark.parametrize("loader", LOADERS)
def test_a_file_that_the_factory_loads_is_watched(loader):
    save, load = LOADERS[loader]
    save("stored")
    product = exported(load.format("stored"))
    append_to("stored")
    assert product.fault() == "stored changed"


def test_a_file_among_the_arguments_is_watched_however_it_is_read():
    Path("weights.h5").touch()
    product = exported("pass", files=["weights.h5"], prompt="long " * 1000)
    append_to("weights.h5")
    assert product.fault() == "weights.h5 changed"


def test_a_file_beside_the_ready_shards_is_watched():
    project.write_data()
    Path("train/weights").touch()
    product = exported("open('train/weights').close()")
    append_to("train/weights")
    assert product.fault() == "train/weights changed"


def test_a_file_that_changes_after_the_factory_read_it_is_read_again():
    Path("weights").touch()
    with pytest.raises(AssertionError, match="weights changed"):
        exported("open('weights').close(); __import__('os').system('sleep 0.05; echo >> weights')")


@pytest.mark.parametrize(
    "write", ["open('cache', 'w').close()", "open('cache', 'w+').close()", "torch.save(1, 'cache')"]
)
def test_a_file_that_the_factory_writes_is_not_watched(write):
    product = exported(f"{write}; open('cache').close()")
    append_to("cache")
    assert product.fault() is None


def test_an_edit_while_a_job_runs_makes_it_run_again():
    project.write_data()
    product = products.artifacts(project.prepare())
    with product.making():
        append_to("train/000000.pb")
    assert product.fault() == "the training data changed"


def test_a_damaged_download_is_fetched_again_and_a_deleted_one_is_not():
    checksum = hashlib.sha256(b"data").hexdigest()
    assert products.fault_of_download(Path(), checksum) is None
    (path := Path("downloads", checksum)).parent.mkdir()
    path.write_bytes(b"data")
    assert products.fault_of_download(Path(), checksum) is None
    path.write_bytes(b"da")
    assert products.fault_of_download(Path(), checksum) == f"{path} was altered or damaged"


def test_a_copy_from_the_hub_is_fetched_again_only_if_it_is_damaged():
    (weights := Path("pretrained/ab/model.safetensors")).parent.mkdir(parents=True)
    weights.write_bytes(b"weights")
    assert products.fault_of_hub_copy(Path(), "ab") is None  # as the first release left it
    with products.hub_copy(Path(), "ab").making():
        pass
    os.truncate(weights, 3)
    assert products.fault_of_hub_copy(Path(), "ab") == "pretrained/ab was altered or damaged"
    shutil.rmtree("pretrained")
    assert products.fault_of_hub_copy(Path(), "ab") is None


@pytest.mark.parametrize("source", ["pets", "pets/*", "pets/**/*.png"])
@pytest.mark.parametrize("clutter", ["@eaDir/0.png", "cat/@eaDir/0.png", "#recycle", "cat/.@__thumb", "$RECYCLE.BIN"])
def test_thumbnail_and_trash_folders_hold_no_samples(source, clutter):
    def save(*paths):
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2)).save(path)

    save(*(images := ["pets/cat/0.png", "pets/dog/0.png"]), f"pets/{clutter}/thumbnail.png")
    assert [str(path) for _, path in files_within(source)] == images
    assert files_of(f"pets/{clutter}/*.png"), "unless the folder is asked for"


def test_the_lock_file_of_an_open_workbook_is_no_data():
    for name in ("sales.xlsx", "~$sales.xlsx"):
        Path(name).touch()
    assert files_of("*.xlsx") == [Path("sales.xlsx")]


def test_a_new_thumbnail_changes_no_data():
    for name in ("pets/cat/0.png", "pets/dog/0.png", "pets/cat/@eaDir/0.png/small.png"):
        Path(name).parent.mkdir(parents=True)
        Image.new("L", (2, 2)).save(name)
    data = {"train": "pets", "test_fraction": 0}
    convert(trial := project.trial_of({"train_data_dir": None, "test_data_dir": None, "data": data}))
    append_to("pets/cat/@eaDir/0.png/small.png")
    assert products.shards(trial).fault() is None
    append_to("pets/cat/0.png")
    assert products.shards(trial).fault() == "the data in pets changed"


@pytest.mark.parametrize("key", ["output_dir", "checkpoints_dir", "log_dir"])
def test_a_read_only_folder_is_refused_before_any_job(key, monkeypatch):
    project.write_data()
    Path("locked").mkdir(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        monkeypatch.setattr(os, "access", lambda path, mode: bool(Path(path).stat().st_mode & 0o200))
    settings = {"checkpoints_dir": "saved", "checkpoint_period": 2} | {key: "locked/new"}
    with pytest.raises(UserError, match=f"`{key}: locked/new` cannot be written, because .*locked is read-only"):
        planned(settings)
