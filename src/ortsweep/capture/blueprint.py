"""Writes the blueprint of a Hugging Face model: all that it takes to put trained weights back into transformers."""

import copy
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ortsweep.capture.huggingface import Wrapper, is_in_body
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.untrained_tokens import Vocabulary
from ortsweep.data.hub import import_transformers
from ortsweep.data.model_config import setting_of
from ortsweep.data.tokenizer import load_tokenizer
from ortsweep.delivery.by_transformers import note_what_is_saved
from ortsweep.errors import UserError
from ortsweep.files import atomically
from ortsweep.objectives import objective_named
from ortsweep.store.blueprint import OTHER_TENSORS, Roles
from ortsweep.store.pretrained import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, Pretrained, files_matching


def write_blueprint(
    module: Wrapper, in_graph: Collection[str], options: ExportOptions, folder: Path
) -> Vocabulary | None:
    """`in_graph` names the initializers of the module's export. Returns what a pretrained language model has seen."""
    assert options.pretrained
    model, source = module.pretrained, options.pretrained.folder
    transformers = import_transformers(options.pretrained)
    original = transformers.AutoConfig.from_pretrained(source, local_files_only=True, trust_remote_code=False)
    exported = {weight for name, weight in model.named_parameters(remove_duplicate=False) if name in in_graph}
    others = {name: each for name, each in model.state_dict(keep_vars=True).items() if each not in exported}
    vocabulary = None
    with atomically(folder) as partial:
        partial.mkdir()
        _config_for_users(module, original, options).to_json_file(partial / CONFIG)
        if model.can_generate():  # `save_pretrained` would refuse the idle settings that many of these files have
            model.generation_config.to_json_file(partial / GENERATION_CONFIG)
        save_file({name: each.detach().contiguous().clone() for name, each in others.items()}, partial / OTHER_TENSORS)
        roles = _roles(module, original, transformers.pytorch_utils.Conv1D)
        is_pretrained = options.pretrained.kind == "model"
        if is_pretrained and not module.task.has_own_head and model.get_output_embeddings() is not None:
            roles = replace(roles, tables=_tables(model))
            vocabulary = _vocabulary(options.pretrained, model, original.get_text_config().vocab_size, in_graph)
        (roles if is_pretrained else replace(roles, resized=list(model.state_dict()))).save(partial)
        note_what_is_saved(options.pretrained, partial)
        module.task.write_files(options.pretrained, options.description, partial)
        if "tokenizer" not in options.description:  # the data came tokenized
            for path in files_matching(source, TOKENIZER_FILES):
                (copied := partial / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copied)
    return vocabulary


def _vocabulary(source: Pretrained, model: Any, known: int, in_graph: Collection[str]) -> Vocabulary:
    special = []
    with suppress(UserError):  # with tokenized data, the model need have no tokenizer
        special = sorted(load_tokenizer(source).added_tokens_decoder)
    names = {x: name for name, x in model.named_parameters(remove_duplicate=False) if name in in_graph}
    inputs, outputs = (names[layer.weight] for layer in (model.get_input_embeddings(), model.get_output_embeddings()))
    return Vocabulary(known, special, inputs, outputs)


def _config_for_users(module: Wrapper, original: Any, options: ExportOptions) -> Any:
    """The model's config, without what only the export needed. Its `dtype` is that of the pretrained files."""
    config = copy.deepcopy(module.pretrained.config)
    config.architectures, config.dtype = (
        [type(module.pretrained).__name__],
        setting_of(original, "dtype") or torch.float32,
    )
    vars(config).pop("configuration_files", None)  # which stay behind
    config.use_cache = getattr(original, "use_cache", True)
    if module.task.classifies:
        objective = objective_named(options.loss)
        config.problem_type = objective.problem_type
        if len(names := _output_names(options.description, objective.has_classes)) == config.num_labels:
            config.id2label = dict(enumerate(names))
            config.label2id = {name: number for number, name in enumerate(names)}
    return config


def _output_names(description: Mapping[str, Any], has_classes: bool) -> list[str]:
    classes, columns = list(description.get("classes", [])), list(description.get("label", []))
    if has_classes:
        return classes
    return classes[1:] if classes and len(columns) <= 1 else columns  # a single output scores the second class


def _tables(model: Any) -> dict[str, str]:
    tables = [layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    first_names = {weight: name for name, weight in model.named_parameters() if any(weight is x for x in tables)}
    every_name = model.named_parameters(remove_duplicate=False)
    return {name: first_names[x].removesuffix(".weight") for name, x in every_name if x in first_names}


def _roles(module: Wrapper, original: Any, conv1d: type) -> Roles:
    model = module.pretrained
    tensors, modules = model.state_dict(keep_vars=True), dict(model.named_modules(remove_duplicate=False))
    linear = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear | conv1d)]
    # Mamba's GPU kernel reads this weight itself, and would pass over an adapter. So PEFT refuses one.
    in_kernels = {f"{name}.out_proj" for name, each in modules.items() if hasattr(each, "A_log")}
    head = [name for name in tensors if not is_in_body(model, name)]
    resized = []
    if len({getattr(each.get_text_config(), "vocab_size", None) for each in (model.config, original)}) > 1:
        tables = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        grown = {weight for table in tables for weight in table.parameters()}
        resized = [name for name, each in tensors.items() if each in grown]
    return Roles(
        adaptable=[f"{name}.weight" for name in linear if name not in in_kernels],
        head=head,
        of_the_task=sorted(module.fresh.difference(resized).union(head if module.task.has_own_head else ())),
        resized=resized,
    )
