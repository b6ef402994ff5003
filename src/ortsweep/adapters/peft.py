"""Writes a trial's adapters as a folder that PEFT loads. It needs neither PEFT nor torch."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from ortsweep.config.settings import Lora, Settings
from ortsweep.errors import UserError, list_some
from ortsweep.ir.adapters import adapter_of, rows_of
from ortsweep.ir.hollow import reference_of
from ortsweep.ir.model_file import initializers_in, weight_names
from ortsweep.ir.program import INFERENCE_MODEL, QUANTIZED, Program
from ortsweep.ir.stored_tensors import FOUR_BITS
from ortsweep.ir.trained_weights import read_trained_weight
from ortsweep.store.blueprint import OTHER_TENSORS, Roles
from ortsweep.store.delivered import QUANTIZATION_CONFIG
from ortsweep.store.paths import Inputs
from ortsweep.store.pretrained import GENERATION_CONFIG, SENTENCE_FILES, Pretrained, files_matching
from ortsweep.store.programs import load_program
from ortsweep.tasks import task_named

_PREFIX, _WRAPPED = "base_model.model.", ".base_layer"


def write_peft_folder(source: Pretrained, settings: Settings, inputs: Inputs, trained: Path, folder: Path) -> None:
    """Fills `folder` with the adapters in the file `trained`, and with each tensor that the pretrained files lack."""
    assert settings.lora and settings.model.task
    program, roles, changed = load_program(inputs.artifacts), Roles.load(inputs.blueprint), weight_names(trained)
    if wrong := sorted((program.trainable.keys() - changed) | (changed - program.shapes.keys())):
        raise UserError(f"{trained} and the compiled model differ in {list_some(wrong, 4)}. Run the sweep again.")
    wanted = {*changed, *roles.of_the_task, *roles.resized}.difference(map(rows_of, program.adapters.tables))
    read = partial(read_trained_weight, inputs.artifacts, program, trained)
    tensors = {name: each for name, each in load_file(inputs.blueprint / OTHER_TENSORS).items() if name in wanted}
    for name in wanted & program.shapes.keys():
        tensors[name] = np.array(read(name) if name in program.adapters.layers else program.adapters.merged(name, read))
    # PEFT stores the rows themselves. A table that has grown is stored whole.
    with_rows = {roles.tables[name]: name for name in program.adapters.tables if name not in roles.resized}
    for module, name in with_rows.items():
        rows = read(name)[program.adapters.tokens] + read(rows_of(name))
        tensors[f"{module}.token_adapter.trainable_tokens_delta"] = rows
    stacks = [name for name in program.adapters.layers if len(program.shapes[name]) == 3]
    linear = {name: is_plain for name, is_plain in program.adapters.layers.items() if name not in stacks}
    modules = [name.removesuffix(".weight") for name in linear]
    wrapped = Counter([*modules, *(name.rpartition(".")[0] for name in stacks)])
    named = dict(_of_experts(stacks, tensors))
    named |= {_key(name, wrapped): each for name, each in tensors.items()}
    (folder / "adapter_model.safetensors").write_bytes(save(named, {"format": "pt"}))

    # PEFT keeps a copy of such a module for each adapter. It loads any other tensor into the base model itself.
    heads = {name.partition(".")[0] for name in roles.head} if set(roles.head) <= set(roles.of_the_task) else ()
    config = _base_model(source) | _hyperparameters(settings.lora)
    config |= {"task_type": task_named(settings.model.task).peft_type, "modules_to_save": sorted(heads) or None}
    config |= {"target_modules": modules, "fan_in_fan_out": not (stacks or any(linear.values()))}
    config |= {"target_parameters": stacks} if stacks else {}
    config |= {"trainable_token_indices": dict.fromkeys(with_rows, program.adapters.tokens)} if with_rows else {}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    if settings.model.quantization:
        rounding = _in_fp8(inputs.artifacts) if settings.model.quantization == "fp8" else _in_nf4(program, roles)
        (folder / QUANTIZATION_CONFIG).write_text(json.dumps(rounding, indent=2) + "\n")
    # The base model's may lack the tokens that end an answer. And sentence-transformers looks for its files here.
    for path in files_matching(inputs.blueprint, [GENERATION_CONFIG, *SENTENCE_FILES]):
        (copied := folder / path.relative_to(inputs.blueprint)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copied)


def _in_fp8(artifacts: Path) -> dict[str, Any]:
    """No loader of transformers rounds like this on every machine, so it lists what a few lines of torch need."""
    stored = {name: reference_of(each) for name, each in initializers_in(artifacts / INFERENCE_MODEL).items()}
    rounded = {name: each for name, each in sorted(stored.items()) if each and each.file.name == QUANTIZED}
    axes = {name.removesuffix(".weight"): int(not each.is_transposed) for name, each in rounded.items()}
    return {"dtype": "float8_e4m3fn", "input_axes": axes}


def _in_nf4(program: Program, roles: Roles) -> dict[str, Any]:
    matrices = {name for name, shape in program.shapes_when_merged.items() if len(shape) == 2}
    plain = (name for name in matrices.union(roles.head) if program.narrow_forms.get(name) != FOUR_BITS)
    skipped = sorted(name.removesuffix(".weight") for name in plain if name.endswith(".weight"))
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": skipped}


def _of_experts(stacks: Sequence[str], tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Takes their adapters out of `tensors`. PEFT wraps a module once for each of its parameters, the first innermost.

    Its A is [experts * rank, inputs], and its B [outputs, rank * experts].
    """
    depths = Counter[str]()
    for name in reversed(stacks):
        module, (a, b) = name.rpartition(".")[0], map(tensors.pop, adapter_of(name))
        keys = adapter_of(_PREFIX + module + _WRAPPED * depths[module])
        matrices = a.reshape(-1, a.shape[2]), np.ascontiguousarray(b.transpose(1, 2, 0)).reshape(b.shape[1], -1)
        yield from zip(keys, matrices, strict=True)
        depths[module] += 1


def _key(name: str, wrapped: Counter[str]) -> str:
    module, dot, own = name.rpartition(".")
    return _PREFIX + module + _WRAPPED * wrapped[module] + dot + own


def _base_model(source: Pretrained) -> dict[str, Any]:
    name, _, revision = (str(source.folder.resolve()), "", "") if source.is_local else source.name.partition("@")
    return {"base_model_name_or_path": name, "revision": revision or None}


def _hyperparameters(lora: Lora) -> dict[str, Any]:
    alpha = int(lora.alpha) if lora.alpha.is_integer() else lora.alpha
    fixed = {"peft_type": "LORA", "bias": "none", "inference_mode": True}
    return fixed | {"r": lora.rank, "lora_alpha": alpha, "lora_dropout": lora.dropout}
