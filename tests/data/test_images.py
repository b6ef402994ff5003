from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from ortsweep.errors import UserError
from ortsweep.store.sources import data_files
from support.project import trial_of
from support.sources import converted

GREY = np.arange(6, dtype=np.uint8).reshape(2, 3) * 51


def save(name, pixels=GREY, **options):
    (path := Path("pets", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.fixture(autouse=True)
def pets(workdir):
    save("cat/1.png")
    save("dog/deeper/1.BMP")


def test_grey_images_however_they_were_saved(caplog):
    save("cat/2.png", GREY.astype(np.uint16) * 257)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    save("cat/3.png", np.rot90(GREY), exif=exif)
    save("cat/4.png", np.dstack([0 * GREY, 255 - GREY]))  # black ink on nothing
    save("cat/5.gif")
    save(".ipynb_checkpoints/1.png")
    for name in ("cat/Thumbs.db", "cat/._1.png", "README.txt"):
        Path("pets", name).touch()
    train, description = converted(train="pets", test_fraction=0)
    np.testing.assert_array_equal(train["images"], np.tile(GREY / np.float32(255), (6, 1, 1, 1)), strict=True)
    assert (train["labels"].tolist(), description["classes"]) == ([0] * 5 + [1], ["cat", "dog"])
    assert "leaving out 1 files that are not images: pets/README.txt" in caplog.text


def test_colour_is_kept_resized_and_standardized_by_channel():
    save("dog/2.png", np.full((9, 5, 3), [255, 0, 51], np.uint8))
    train, _ = converted(train="pets", image_size=[4, 6], test_fraction=0)
    np.testing.assert_array_equal(train["images"][1], np.full((4, 6, 3), [1, 0, 0.2], "f4").transpose(2, 0, 1))
    images = converted(train="pets", image_size=4, standardize=True, test_fraction=0)[0]["images"]
    np.testing.assert_allclose([images.mean((0, 2, 3)), images.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-6)
    assert converted(train="pets", image_size=4, image_channels=1, test_fraction=0)[0]["images"].shape == (3, 1, 4, 4)


def test_the_split_is_stratified_over_many_files():
    for number in range(299):
        save(f"cat/{number}x.png")
    for number in range(99):
        save(f"dog/{number}.png", 255 - GREY)
    _, test, _ = converted(train="pets/*/*.png", test_fraction=0.1)
    assert np.bincount(test["labels"]).tolist() == [30, 10]
    assert (test["images"][:, 0, 0, 0] == test["labels"]).all()


def test_snakemake_is_given_folders_and_not_files():
    trial = trial_of({"train_data_dir": None, "test_data_dir": None, "data.train": "pets"})
    assert list(map(str, data_files(trial.settings)["train"])) == ["pets"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: save("dog/2.png", GREY.T), "pets/dog/2.png is 3 high and 2 wide.*`data.image_size`"),
        (lambda: save("stray.png"), "pets/stray.png is in no class's folder"),
        (lambda: Path("pets/dog/2.jpg").write_text("<html>"), "pets/dog/2.jpg cannot be read as an image"),
        (lambda: Path("pets/dog/2.png").write_bytes(Path("pets/cat/1.png").read_bytes()[:45]), "2.png cannot be read"),
        (lambda: save("dog/2.tif", GREY.astype("f4")), "no known white"),
        (lambda: [save("train/cat/1.png"), save("test/cat/1.png")], "Name the folder that holds one for each class"),
    ],
)
def test_a_mistake_names_its_file_and_leaves_nothing(change, expected):
    change()
    with pytest.raises(UserError, match=expected):
        converted(train="pets", test_fraction=0)
    assert list(Path("results/data").iterdir()) == []


def test_a_held_out_image_is_not_trained_on():
    save("cat/held.png", 255 - GREY)
    assert converted(train="pets", test="pets/*/held.png")[-1]["samples"] == {"train": 2, "validation": 0, "test": 1}
