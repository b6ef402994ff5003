"""Has transformers save a trained model, one file's weights at a time, and finds out whether others could."""

import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor

from ortsweep.capture.lazy_weights import as_tensor
from ortsweep.capture.module_state import owner_of
from ortsweep.data.hub import import_transformers
from ortsweep.errors import UserError, list_some
from ortsweep.ir.adapters import Read
from ortsweep.store.blueprint import OTHER_TENSORS, Saved
from ortsweep.store.pretrained import CONFIG, Pretrained


def note_what_is_saved(source: Pretrained, blueprint: Path) -> None:
    """Adds `Saved` to the blueprint, unless saving would rename, convert or drop tensors, or change nested configs."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    model = _blank_model(source, blueprint)
    converts = any(not isinstance(x, PrefixChange) for x in get_model_conversion_mapping(model, add_legacy=False))
    if converts or model._keys_to_ignore_on_save or model.config.sub_configs:
        return
    blanks = model.state_dict(keep_vars=True)
    names = {blanks[name]: name for name in remove_tied_weights_from_state_dict(dict(blanks), model)}
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        config = Path(scratch, CONFIG).read_text("utf-8")
    Saved(
        shapes={name: [*blank.shape] for blank, name in names.items()},
        buffers=[name for blank, name in names.items() if not isinstance(blank, torch.nn.Parameter)],
        ties={name: names[blank] for name, blank in blanks.items() if names[blank] != name},
        config=config,
    ).save(blueprint)


def _blank_model(source: Pretrained, blueprint: Path) -> Any:
    transformers = import_transformers(source)
    config = transformers.AutoConfig.from_pretrained(blueprint, local_files_only=True, trust_remote_code=False)
    with torch.random.fork_rng([]), torch.device("meta"):
        return getattr(transformers, config.architectures[0])(config)


def save_weights(
    source: Pretrained,
    blueprint: Path,
    shapes: Mapping[str, Sequence[int]],
    read: Read,
    dtype: str,
    largest_shard: int,
    folder: Path,
) -> None:
    """Writes the tensors of these shapes and config.json.

    The module has no memory of its own. transformers takes its weights for offloaded, and asks for each in turn.
    """
    transformers, model = import_transformers(source), _blank_model(source, blueprint)
    weight_type = model.config.dtype if dtype == "source" else torch.float32
    others = load_file(blueprint / OTHER_TENSORS)
    stored_as = _stored_names(model, {name: each.shape for name, each in others.items()} | dict(shapes))
    weights = {name for name, _ in model.named_parameters(remove_duplicate=False)}

    def tensor(name: str) -> Tensor:
        values = as_tensor(read(stored_as[name])) if stored_as[name] in shapes else others[stored_as[name]]
        return values.to(weight_type) if name in weights else values

    blanks: dict[str, Tensor] = {}
    for name, stored in stored_as.items():
        owner, last = owner_of(model, name)
        if name not in weights:
            owner._buffers[last] = tensor(name)
        else:  # tied weights are one object
            blank = torch.empty_like(owner._parameters[last], dtype=weight_type)  # type: ignore[arg-type]
            owner._parameters[last] = blanks.setdefault(stored, torch.nn.Parameter(blank))  # type: ignore[assignment]
    model.hf_device_map = {"": "disk"}
    offloaded = mock.patch.object(transformers.modeling_utils, "load_offloaded_parameter", lambda _, name: tensor(name))
    with offloaded, warnings.catch_warnings(action="ignore"):
        model.save_pretrained(
            folder, max_shard_size=largest_shard, save_original_format=_converts_singly(model, largest_shard)
        )
    for path in folder.glob("*.safetensors"):  # which safetensors makes readable by their owner alone
        shutil.copymode(folder / CONFIG, path)


def _converts_singly(model: Any, largest_shard: int) -> bool:
    """Whether the published form can be restored within each file. Not if it joins weights that may lie in two."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    is_sharded = sum(each.nbytes for each in model.state_dict().values()) > largest_shard
    return not (is_sharded and any(len(each.target_patterns) > 1 for each in get_model_conversion_mapping(model)))


def _stored_names(model: Any, stored: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """For each name in the model's state dict. A tied weight is stored under only one of its names."""
    blanks = model.state_dict(keep_vars=True)
    of_blank = {blanks[name]: name for name in stored if name in blanks}
    found = {name: name if name in stored else of_blank[blank] for name, blank in blanks.items() if blank in of_blank}
    faults = {
        "lacks": [name for name in blanks if name not in found],
        "has the surplus tensors": [name for name in stored if name not in blanks],
        "has another shape for": [name for name, each in found.items() if [*stored[each]] != [*blanks[name].shape]],
    }
    if listed := [f"{fault} {list_some(names, 4)}" for fault, names in faults.items() if names]:
        raise UserError(
            f"The trained model does not fit transformers' {type(model).__name__}: it {', and '.join(listed)}. "
            "Use the version of transformers that exported the model, which the trial's provenance.json names."
        )
    return found
