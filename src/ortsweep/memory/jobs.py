"""The host memory of the jobs around training, in bytes. Mapped files count, since SLURM may count them."""

import json
from contextlib import suppress
from pathlib import Path

from ortsweep.config.settings import Settings
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import HOST_BESIDE_A_GPU, LIBRARIES, MB, evaluation_activations, possible_targets
from ortsweep.store.pretrained import CONFIG, pretrained_model, weight_files

PREPARING = 2500 * MB  # transformers or the compiler, with the graphs of a deep model
_COPIES_OF_A_SMALL_MODEL = 8  # what is no weight stays in the graphs, and the compiler has several of those
_SMALL_MODEL = 256 * MB


def export_bytes(settings: Settings) -> int:
    """The module in float32, beside the files that it is loaded from. A factory's size is not known beforehand."""
    if not (pretrained := pretrained_model(settings)):
        return PREPARING
    stored, is_float32 = sum(file.stat().st_size for file in weight_files(pretrained.folder) if file.is_file()), False
    with suppress(OSError, ValueError, AttributeError):  # the export says what is wrong with it
        config = json.loads((pretrained.folder / CONFIG).read_bytes())
        is_float32 = (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32"
    return PREPARING + stored * (2 if is_float32 else 3)


def compilation_bytes(model: Path) -> int:
    """The weights are hashed and copied from their mapped files, which are taken to be named after the model's."""
    files = [each for each in model.parent.glob("*") if each.name.startswith(model.name) and each.is_file()]
    stored = sum(file.stat().st_size for file in files)
    return PREPARING + stored + _COPIES_OF_A_SMALL_MODEL * min(stored, _SMALL_MODEL)


def guard_bytes(settings: Settings, footprint: Footprint, on_gpu: bool, activation_bytes: int) -> int:
    """One process runs the whole model, first as its author wrote it and then compiled, and compares the gradients."""
    trained = settings.horizontal_parallel_size * sum(stage.trained for stage in footprint.stages)
    weights = (4 + 2 * settings.use_mixed_precision) * footprint.weights
    return HOST_BESIDE_A_GPU * on_gpu + PREPARING + weights * 3 // 2 + 4 * trained + 2 * activation_bytes


def evaluation_bytes(settings: Settings, footprint: Footprint, on_gpu: bool) -> int:
    """Of a model that one process evaluates. One that is spread over ranks gets what its training had."""
    if on_gpu:
        return HOST_BESIDE_A_GPU + 4 * footprint.weights
    batch_size = footprint.fixed_batch_size or settings.batch_size or 1
    targets = possible_targets(settings, on_gpu)
    activations = (evaluation_activations(stage, each, batch_size) for stage in footprint.stages for each in targets)
    # The torch executor copies what it cannot write to.
    return LIBRARIES + (8 if "torch" in targets else 4) * footprint.weights + max(activations, default=0)
