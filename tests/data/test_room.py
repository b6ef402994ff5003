import shutil
from pathlib import Path

import pytest
from PIL import Image

from ortsweep import machine
from ortsweep.errors import UserError
from support.pretrained import save_tokenizer, write_table
from support.sources import converted


@pytest.fixture(autouse=True)
def small_machine(workdir, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(machine, "total_memory", lambda: 4 * 10**9)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (20000, "Each sample of pets would be larger than 2 GB"),
        (10000, "Converting a sample of pets would take 4.8 GB of memory, and this machine has 4.0 GB"),
        (5000, "The 4 samples of pets would take 1.2 GB of disk, and 1.0 GB are free"),
    ],
)
def test_images_that_do_not_fit(size, expected):
    for name in ("a/1.png", "a/2.png", "b/1.png", "b/2.png"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(Path("pets", name))
    with pytest.raises(UserError, match=rf"{expected}.*`data.image_size`"):
        converted(train="pets", image_size=size)


def test_windows_that_do_not_fit():
    Path("a.txt").write_text("ab" * 20000)
    with pytest.raises(UserError, match=r"of disk.*raise `data.stride`"):
        converted(train="a.txt", context=10000, stride=1)


def test_padding_that_does_not_fit():
    with pytest.raises(UserError, match=r"larger than 2 GB.*Lower `data.context`"):
        converted(train=write_table(), tokenizer=save_tokenizer("plain"), context=10**9)


def test_categories_that_do_not_fit():
    Path("a.csv").write_text("key,y\n" + "".join(f"{row},0\n" for row in range(20000)))
    with pytest.raises(UserError, match=r"1\.6 GB of disk.*`data.categorical`"):
        converted(train="a.csv", categorical="key")
