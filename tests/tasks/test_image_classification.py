"""Image classifiers beside transformers' own models, processors and pipeline."""

import csv
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from ortsweep.cli import main
from ortsweep.config.parse import read_yaml
from ortsweep.data.hub import import_transformers
from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.report.summary import summarize
from ortsweep.store import products
from ortsweep.store.blueprint import Roles
from ortsweep.store.description import read_description
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial
from support.drawings import write_folder, write_parquet
from support.layouts import layout
from support.pretrained import everything_in, exported, trained
from support.project import exported_weights, load_into, metrics, trial_of
from support.workflow import ROOT

BEST = Path("results/best")
CLASSES = ["circle", "square", "triangle"]
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
CONFIGS = {
    "vit": VIT | {"image_size": 16, "patch_size": 8, "initializer_range": 0.2},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
}
CONFIGS["clip"] = {"vision_config": CONFIGS["vit"], "text_config": VIT}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROCESSORS = {
    "vit": {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}},
    "resnet": {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 24, "crop_pct": 0.75} | IMAGENET,
}


@pytest.fixture(autouse=True)
def pictures(workdir):
    write_folder("shapes", 12)


def saved(kind, weights=True, processor=None, **settings):
    """Returns the config that trains it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | settings)
    (AutoModelForImageClassification.from_config(config) if weights else config).save_pretrained(kind)
    if processor is not False:
        Path(kind, "preprocessor_config.json").write_text(json.dumps(processor or PROCESSORS[kind]))
    return {
        "model": {"huggingface": kind, "task": "image-classification"},
        "data": {"train": "shapes", "test_fraction": 0},
        "global_batch_size": 4,
        "num_updates": 20,
        "shuffle_data": False,
        "training_optimizer_name": "SGD",
        "lr_params": {"initial_lr": 0.02},
    }


def files():
    return sorted(Path("shapes").glob("*/*.png"))


def processed(folder):
    images = [Image.open(path).convert("RGB") for path in files()]
    return AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")["pixel_values"]


def converted(config, overrides=None):
    convert(trial := trial_of(overrides, config))
    return everything_in(trial.inputs.data.train), read_description(trial.inputs.data.converted)


def deliver(trial):
    evaluate(trial)
    summarize(plan_sweep(trial.config))


def assert_predicts_as_the_pipeline(*sources):
    classify = transformers.pipeline("image-classification", str(BEST / "huggingface"))
    expected = [{each["label"]: each["score"] for each in classify(str(path))} for path in files()]
    for source in ("shapes", *sources):
        assert not main(["predict", str(BEST), source, "--output", "predicted.csv"])
        rows = list(csv.DictReader(Path("predicted.csv").read_text().splitlines()))
        if source != "shapes":  # which has them in the order in which they were drawn
            rows = [rows[int(path.stem)] for path in files()]
        for row, scores in zip(rows, expected, strict=True):
            assert row["label"] == max(scores, key=scores.get)
            assert {name: float(row[f"probability_{name}"]) for name in CLASSES} == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize(("kind", "settings"), [("resnet", {}), ("vit", layout(dp=2, tp=2, pp=2, zero=1))])
def test_twenty_updates_and_the_predictions_are_those_of_transformers(kind, settings):
    trial = trained(saved(kind, num_labels=5), settings)
    guard(trial)
    model = AutoModelForImageClassification.from_pretrained(kind, num_labels=3, ignore_mismatched_sizes=True)
    load_into(model, {name: x for name, x in exported_weights(trial).items() if "classifier" in name}).train()
    pixels, labels = processed(kind), torch.tensor([CLASSES.index(path.parent.name) for path in files()])
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for rows in torch.arange(80).view(20, 4) % 12:
        loss = model(pixels[rows], labels=labels[rows]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4)

    deliver(trial)
    write_parquet("shapes.parquet", 12)
    assert_predicts_as_the_pipeline("shapes.parquet")


def test_the_example_under_lora_ends_in_transformers_and_in_peft():
    config = read_yaml(ROOT / "config/examples/shapes.yaml")
    tiny = {"model.huggingface": saved("vit")["model"]["huggingface"], "output_dir": "results", "num_epochs": 0.2}
    deliver(trained(config, tiny | {"data.train": str(ROOT / config["data"]["train"])}))
    assert_predicts_as_the_pipeline()
    merged = AutoModelForImageClassification.from_pretrained(BEST / "huggingface")
    assert list(merged.config.id2label.values()) == ["triangle", "square", "circle"]  # as the file numbers them
    base = AutoModelForImageClassification.from_pretrained("vit", num_labels=3, ignore_mismatched_sizes=True)
    adapted, pixels = peft.PeftModel.from_pretrained(base, BEST / "adapter"), processed("vit")
    assert all(x.any() for name, x in adapted.named_parameters() if "lora_B" in name)
    np.testing.assert_allclose(adapted(pixels).logits.detach(), merged(pixels).logits.detach(), atol=1e-5)


def test_a_config_alone_gets_a_plain_processor():
    config = saved("resnet", weights=False, processor=False)
    with pytest.raises(UserError, match=r"its config names no size. Set `data.image_size`"):
        converted(config)
    deliver(trial := trained(config, {"data.image_size": [12, 20], "num_updates": 2}))
    stretched = [np.asarray(Image.open(path).resize((20, 12), Image.Resampling.BILINEAR)) for path in files()]
    stored = everything_in(trial.inputs.data.train)["images"]
    np.testing.assert_allclose(stored, np.transpose(stretched, (0, 3, 1, 2)) / 127.5 - 1, atol=1e-6)
    assert_predicts_as_the_pipeline()


@pytest.mark.parametrize(
    "processor",
    [
        PROCESSORS["resnet"],
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16},
        {"image_processor_type": "MobileViTImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16},
        {"image_processor_type": "EfficientNetImageProcessor", "size": 16, "rescale_offset": True},
        {"image_processor_type": "ViTImageProcessorFast", "size": 16, "do_rescale": False, "do_normalize": False},
    ],
    ids=lambda each: next(iter(each.values())),
)
def test_the_shards_hold_what_the_processor_gives(processor):
    shards, _ = converted(saved("resnet", weights=False, processor=processor))
    np.testing.assert_allclose(shards["images"], processed("resnet"), atol=1e-5, rtol=1e-6)


def test_a_pretrained_head_keeps_the_meaning_of_its_outputs():
    trial = exported(saved("vit", id2label={0: "Square", 1: "Triangle", 2: "Circle"}))
    pretrained = AutoModelForImageClassification.from_pretrained("vit").classifier.weight.detach()
    np.testing.assert_array_equal(exported_weights(trial)["classifier.weight"], pretrained[[2, 0, 1]])


def test_clips_classifier_is_its_head():
    trial = exported(saved("clip", processor=PROCESSORS["vit"]))
    assert Roles.load(trial.inputs.blueprint).head == ["classifier.weight", "classifier.bias"]


def test_image_size_scales_the_processor():
    shards, _ = converted(saved("resnet", weights=False), {"data.image_size": 36})
    saved("resnet", weights=False, processor=PROCESSORS["resnet"] | {"size": 36})
    np.testing.assert_allclose(shards["images"], processed("resnet"), atol=1e-5)


def test_grey_images_of_8_and_16_bits():
    grey = np.asarray(Image.open(files()[0]).convert("L"))
    Image.fromarray(grey).save(files()[0])
    Image.fromarray(grey.astype(np.uint16) * 257).save(files()[1])
    images = converted(saved("resnet", weights=False))[0]["images"]
    np.testing.assert_allclose(images[:2], processed("resnet")[[0, 0]], atol=1e-5)
    one_channel = converted(saved("vit", weights=False, processor=False, num_channels=1))[0]["images"]
    assert one_channel.shape == (12, 1, 16, 16)


def test_a_table_gives_the_folders_images_and_the_names_of_its_classes():
    config = saved("vit", weights=False)
    write_parquet("shapes.parquet", 12, unlabelled=1)
    table, description = converted(config, {"data.train": "shapes.parquet", "data.missing": "drop"})
    assert (table["labels"][:4].tolist(), description["classes"]) == ([-100, 1, 2, 0], CLASSES[::-1])
    np.testing.assert_array_equal(table["images"][[int(x.stem) for x in files()]], converted(config)[0]["images"])


def test_standardized_targets_leave_the_images_normalized():
    rows = [{"image": path.read_bytes(), "label": number / 2} for number, path in enumerate(files())]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    regression = {"data.train": "a.parquet", "data.standardize_labels": True, "loss": "mse"}
    shards, _ = converted(saved("resnet", weights=False), regression)
    np.testing.assert_allclose(shards["images"], processed("resnet"), atol=1e-5)
    assert shards["labels"].std() == pytest.approx(1)


def test_the_images_are_converted_again_only_for_another_processor():
    config = saved("vit")
    trial = trial_of({}, config)
    convert(Trial.from_shared_settings(trial.shared_settings("data")))  # as the workflow does
    others = {"model.args.hidden_dropout_prob": 0.2, "seed": 1, "data.augment.flip": True}
    assert products.shards(trial_of(others, config)).fault() is None
    saved("vit", processor=PROCESSORS["vit"] | IMAGENET)
    assert "processor vit changed" in products.shards(trial).fault()


@pytest.mark.parametrize(
    ("processor", "settings", "message"),
    [
        (False, {}, "has no preprocessor_config.json, which says how its weights expect images"),
        ({"image_processor_type": "ViTImageProcessor", "size": {"shortest_edge": 16}}, {}, "one height and width"),
        (PROCESSORS["resnet"], {"data.image_size": [16, 24]}, r"cannot give `data.image_size: \[16, 24\]`"),
        (None, {"data.image_channels": 1}, "does not work on images of 1 channels"),
        (None, {"data.image_size": 32}, r"does not take images of \[3, 32, 32\].*Change `data.image_size`"),
        (None, {"data.standardize": True}, "has no effect with `model.task: image_classification`"),
        (None, {"data.train": "sklearn:digits"}, "cannot learn from.*Give a folder with a folder of images"),
        (None, {"data.train": "numbers.parquet"}, "has no column of images"),
    ],
)
def test_mistakes(processor, settings, message):
    pyarrow.parquet.write_table(pa.table({"x": [1, 2], "label": [0, 1]}), "numbers.parquet")
    with pytest.raises(UserError, match=message):
        exported(saved("vit", processor=processor), settings)


def test_a_torchvision_that_does_not_import_is_hidden_from_transformers(workdir, monkeypatch):
    Path("torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setitem(sys.modules, "torchvision", None)  # so that the entry is restored afterwards
    del sys.modules["torchvision"]
    assert importlib.util.find_spec("torchvision")
    import_transformers("A model")
    assert importlib.util.find_spec("torchvision") is None  # which is how transformers looks for it
