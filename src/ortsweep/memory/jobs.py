"""The host memory of the jobs around training, in bytes. Mapped files count, since SLURM may count them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortsweep.config.settings import Settings
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import HOST_BESIDE_A_GPU, LIBRARIES, MB, evaluation_activations, possible_targets
from ortsweep.store.pretrained import CONFIG, Pretrained, pretrained_model, pretrained_teacher, weight_files

PREPARING = 2500 * MB  # transformers or the compiler, with the graphs of a deep model
_COPIES_OF_A_SMALL_MODEL = 8  # what is no weight stays in the graphs, and the compiler has several of those
_SMALL_MODEL = 256 * MB
_BESIDE_THE_FILES = 8192 * MB  # room for an embedding that grows, or a model that no miniature stands for


def stays_in_files(settings: Settings) -> bool:
    """Whether it is a Hugging Face text model whose matrices the export and the guard will leave in their files."""
    return _stays_in_files(pretrained_model(settings), settings)


def _stays_in_files(pretrained: Pretrained | None, settings: Settings) -> bool:
    if not pretrained or settings.model.task == "image_classification":
        return False
    has_safetensors = any(file.suffix == ".safetensors" for file in weight_files(pretrained.folder))
    return has_safetensors and not pretrained.has_adapter and "expert" not in str(_config_of(pretrained))


def _config_of(pretrained: Pretrained) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):  # the export says what is wrong with it
        return dict(json.loads((pretrained.folder / CONFIG).read_bytes()))
    return {}


def export_bytes(settings: Settings) -> int:
    """The module in float32, beside the files that it is loaded from. A factory's size is not known beforehand."""
    return PREPARING + max(_loaded_bytes(each(settings), settings) for each in (pretrained_model, pretrained_teacher))


def _loaded_bytes(pretrained: Pretrained | None, settings: Settings) -> int:
    if not pretrained:
        return 0
    stored = sum(file.stat().st_size for file in weight_files(pretrained.folder) if file.is_file())
    config = _config_of(pretrained)
    size = stored * (2 if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32" else 3)
    return min(size, _BESIDE_THE_FILES) if _stays_in_files(pretrained, settings) else size


def compilation_bytes(model: Path) -> int:
    """The weights are hashed and copied from their mapped files, which are taken to be named after the model's."""
    files = [each for each in model.parent.glob("*") if each.name.startswith(model.name) and each.is_file()]
    stored = sum(file.stat().st_size for file in files)
    return PREPARING + stored + _COPIES_OF_A_SMALL_MODEL * min(stored, _SMALL_MODEL)


def guard_bytes(settings: Settings, footprint: Footprint, on_gpu: bool, activation_bytes: int) -> int:
    """One process runs the whole model, first as its author wrote it and then compiled, and compares the gradients."""
    trained = settings.horizontal_parallel_size * sum(stage.trained for stage in footprint.stages)
    held = min(trained + 2 * footprint.largest_frozen, footprint.weights)
    weights = (4 + 2 * settings.use_mixed_precision) * (held if stays_in_files(settings) else footprint.weights)
    fixed = HOST_BESIDE_A_GPU * on_gpu + PREPARING + _loaded_bytes(pretrained_teacher(settings), settings)
    return fixed + weights * 3 // 2 + 4 * trained + 2 * activation_bytes


def evaluation_bytes(settings: Settings, footprint: Footprint, on_gpu: bool) -> int:
    """Of a model that one process evaluates. One that is spread over ranks gets what its training had."""
    is_whole = len(footprint.stages) == 1 and settings.horizontal_parallel_size == 1
    narrow = [stage for stage in footprint.stages if is_whole and stage.widened_bytes]
    held = sum(x.frozen_bytes - x.teacher_bytes + 4 * x.trained + 2 * x.widened_bytes for x in narrow)
    if on_gpu:
        return HOST_BESIDE_A_GPU + (held or 4 * footprint.weights)
    batch_size = footprint.samples_at(settings.batch_size)
    targets = possible_targets(settings, on_gpu)
    activations = (evaluation_activations(stage, each, batch_size) for stage in footprint.stages for each in targets)
    # The torch executor copies what it cannot write to.
    return LIBRARIES + (held or (8 if "torch" in targets else 4) * footprint.weights) + max(activations, default=0)
