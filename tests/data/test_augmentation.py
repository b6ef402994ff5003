import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image, ImageEnhance

from ortsweep.config.augment import Augment
from ortsweep.data.loader.augmentation.choosing import augmentation
from ortsweep.data.loader.augmentation.effects import ColourJitter, Crop
from ortsweep.data.loader.augmentation.mixup import PARTNER_LABELS, PARTNER_SHARE
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.ir.inputs import Input
from ortsweep.objectives import objective_named
from support.project import trial_of, write_shards

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3, 9, 12)).astype(np.uint8)
IMAGES, LABELS = PIXELS / np.float32(255), np.arange(8)
EVERYTHING = {"crop": 0.3, "flip": True, "color_jitter": 0.4, "mixup": 1}
ON_DIGITS = {"train_data_dir": None, "test_data_dir": None, "data": {"train": "sklearn:digits"}}


@pytest.fixture
def made(tmp_path_factory):
    """Returns a transform over eight samples, and a function that applies it."""

    def make(augment, loss="cross_entropy", description=None, seed=0, **arrays):
        folder = tmp_path_factory.mktemp("shards") / "train"
        arrays = write_shards(folder, **{"labels": LABELS} | (arrays or {"images": IMAGES}))
        types = {name: "int64" if x.dtype == np.int64 else "float32" for name, x in arrays.items()}
        shards, inputs = Shards(folder), [Input(name, name, types[name], x.shape[1:]) for name, x in arrays.items()]
        transform = augmentation(
            Augment(**augment), shards, description or {}, inputs, objective_named(loss).mixed_labels, 8, seed
        )
        return transform, lambda update=1, places=LABELS: transform(
            Feed(shards, inputs).batch, update, np.array(places)
        )

    return make


def test_a_sample_depends_on_the_seed_the_update_and_its_position_alone(made):
    _, apply = made(EVERYTHING)
    whole = apply(3)
    for places in ([0], [7, 2], [4, 4, 4]):
        for name, values in apply(3, places).items():
            np.testing.assert_array_equal(values, whole[name][places], strict=True)
    for other in (apply(4), made(EVERYTHING, seed=1)[1](3)):
        assert (other["images"] != whole["images"]).any((1, 2, 3)).all()
    copies = made({"crop": 0.3}, images=IMAGES[[0] * 8])[1]()["images"]
    assert len({each.tobytes() for each in copies}) > 6


def test_a_crop_is_a_box_that_torch_has_enlarged():
    for drawn in np.random.default_rng(1).random((20, Crop.draws)).tolist():
        planes, (rows, columns) = IMAGES[0].copy(), Crop(0.2).box(9, 12, drawn)
        expected = torch.nn.functional.interpolate(torch.tensor(IMAGES[:1, :, rows, columns]), (9, 12), mode="bilinear")
        Crop(0.2)(planes, drawn)
        np.testing.assert_allclose(planes, expected[0], atol=1e-6)


def test_boxes_have_every_allowed_area_shape_and_place():
    boxes = [Crop(0.25).box(300, 400, drawn) for drawn in np.random.default_rng(1).random((3000, Crop.draws)).tolist()]
    top, bottom, left, right = np.array([[y.start, y.stop, x.start, x.stop] for y, x in boxes]).T
    heights, widths = (bottom - top) / 300, (right - left) / 400
    np.testing.assert_allclose([(heights * widths).min(), (heights * widths).max()], [0.25, 1], atol=0.02)
    np.testing.assert_allclose([(widths / heights).min(), (widths / heights).max()], [3 / 4, 4 / 3], atol=0.01)
    assert (top.min(), bottom.max(), left.min(), right.max()) == (0, 300, 0, 400)
    np.testing.assert_allclose([(top + bottom).mean() / 300, (left + right).mean() / 400], 1, atol=0.02)


def test_half_of_the_images_are_mirrored(made):
    _, apply = made({"flip": True})
    images = np.array([apply(update)["images"] for update in range(1, 51)])
    is_mirrored = (images == IMAGES[..., ::-1]).all((2, 3, 4))
    assert (is_mirrored != (images == IMAGES).all((2, 3, 4))).all()
    assert 0.43 < is_mirrored.mean() < 0.57


@pytest.mark.parametrize("drawn", [(0.9, 0.1, 0.8), (0.2, 0.95, 0.05)])
def test_colours_change_as_pillow_changes_them(drawn):
    image = Image.fromarray(PIXELS[0].transpose(1, 2, 0))
    for kind, each in zip((ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), drawn, strict=True):
        image = kind(image).enhance(0.6 + 0.8 * each)
    ColourJitter(0.4, np.float32(0), np.float32(255))(planes := PIXELS[0].astype(np.float32), drawn)
    # Pillow cuts off the fraction after each step.
    np.testing.assert_allclose(planes.transpose(1, 2, 0), np.asarray(image), atol=3)


def test_the_result_is_the_same_however_the_pixels_are_stored(made):
    expected = made(EVERYTHING)[1]()["images"]
    as_in_keras = made(EVERYTHING, x=np.ascontiguousarray(PIXELS.transpose(0, 2, 3, 1)))[1]()["x"]
    np.testing.assert_allclose(as_in_keras.transpose(0, 3, 1, 2) / 255, expected, atol=1e-5)

    mean, deviation = np.float32([[[0.5]], [[0.4]], [[0.3]]]), np.float32([[[0.2]], [[0.3]], [[0.4]]])
    description = {"scaling": {"images": {"mean": mean.tolist(), "std": deviation.tolist()}}}
    standardized = made(EVERYTHING, description=description, images=(IMAGES - mean) / deviation)[1]()["images"]
    np.testing.assert_allclose(standardized * deviation + mean, expected, atol=1e-5)

    grey, without_channels = (made(EVERYTHING, x=x)[1]()["x"] for x in (IMAGES[:, :1], IMAGES[:, 0]))
    np.testing.assert_array_equal(without_channels, grey[:, 0])


def test_mixup_blends_each_augmented_sample_with_the_one_before(made):
    others = IMAGES[:, 0, 0]
    alone, batch = (made(EVERYTHING | {"mixup": each}, images=IMAGES, other=others)[1]() for each in (0, 1))
    (share,) = set(batch[PARTNER_SHARE].tolist())
    for name in ("images", "other"):
        expected = (1 - share) * alone[name] + share * np.roll(alone[name], 1, 0)
        np.testing.assert_allclose(batch[name], expected, atol=1e-6)
    assert (batch["labels"].tolist(), batch[PARTNER_LABELS].tolist()) == ([*range(8)], [7, *range(7)])


def test_mixup_blends_targets_but_not_those_that_are_ignored(made):
    labels = np.float32([0, 1, -100, 0, 0, 1, 1, 1])
    transform, apply = made({"mixup": 1}, "bce_with_logits", images=IMAGES, labels=labels)
    share = transform.share(1)
    np.testing.assert_allclose(apply()["labels"], [share, 1 - share, -100, 0, 0, 1 - share, 1, 1], atol=1e-6)
    blended = made({"mixup": 1}, "mse", images=IMAGES, labels=labels)[1]()["labels"]
    np.testing.assert_allclose(blended, (1 - share) * labels + share * np.roll(labels, 1), atol=1e-4)


@pytest.mark.parametrize("alpha", [0.2, 4])
def test_mixups_share_has_the_beta_distribution(made, alpha):
    transform, _ = made({"mixup": alpha})
    assert scipy.stats.kstest(list(map(transform.share, range(1, 1001))), "beta", (alpha, alpha)).pvalue > 0.01


@pytest.mark.parametrize(
    ("augment", "arrays", "message"),
    [
        ({"flip": True}, {"x": IMAGES[:, 0, 0]}, "needs one tensor of images.*Give images of 2 or 3 axes"),
        ({"flip": True}, {"x": IMAGES, "y": IMAGES}, "Name the array of images 'images'"),
        ({"crop": True}, {"x": IMAGES, "labels": np.zeros((8, 9, 12), np.int64)}, "crop` would move.*of 'labels'"),
        ({"color_jitter": True}, {"x": IMAGES - 0.5}, "needs pixels from 0 to 1 or to 255, but 'x' has -0.5 to 0.5"),
        ({"mixup": True}, {"x": IMAGES, "kind": LABELS}, "cannot blend the input 'kind', which is int64"),
    ],
)
def test_data_that_does_not_fit_is_refused(made, augment, arrays, message):
    with pytest.raises(UserError, match=message):
        made(augment, **arrays)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.augment.flip": True, "data.train": "a.csv"}, "`data.augment.flip: true` has no effect on csv data"),
        ({"data.augment.mixup": 1, "loss": "model"}, "needs a loss over two labels"),
        ({"data.augment.mixup": 1, "batch_size": 1}, "has only one. Raise `global_batch_size`"),
        ({"data.augment.crop": 224}, "`data.augment.crop: 224` is not valid: it must be less than or equal to 1"),
        ({"data.augment.colour_jitter": 0.1}, "Did you mean 'color_jitter'"),
    ],
)
def test_mistakes_in_the_config(workdir, settings, message):
    (workdir / "a.csv").touch()
    with pytest.raises(UserError, match=message):
        trial_of(ON_DIGITS | settings)


def test_augmentation_renames_a_trial_and_shares_its_shards_and_its_export(workdir):
    plain = trial_of(ON_DIGITS)
    assert trial_of(ON_DIGITS | {"data.augment": dict.fromkeys(EVERYTHING, "false")}).name == plain.name
    for key in EVERYTHING:
        trial = trial_of(ON_DIGITS | {f"data.augment.{key}": True})
        assert trial.name != plain.name
        assert (trial.inputs.data.train, trial.inputs.model) == (plain.inputs.data.train, plain.inputs.model)
        assert (trial.inputs.artifacts == plain.inputs.artifacts) == (key != "mixup")
