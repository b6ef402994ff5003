"""Decides, under LoRA, which layers get an adapter, and which weights train in full beside the adapters."""

import logging
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from onnx import ModelProto

from ortsweep.config.settings import Lora
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some, suggest
from ortsweep.ir.adapters import Adapters, is_adapter
from ortsweep.ir.initializers import Initializers
from ortsweep.ir.linear_weights import LinearWeight, last_layers, linear_weight, uses_of_table
from ortsweep.ir.links import Links
from ortsweep.ir.mixtures import expert_weights
from ortsweep.store.blueprint import Roles

logger = logging.getLogger(__name__)


class Wishes(NamedTuple):
    """What decides the choice. A field without a comment is the config key of the same name."""

    lora: Lora
    weights_to_train: Sequence[str]
    weights_not_to_train: Sequence[str]
    roles: Roles | None  # of a Hugging Face model's weights
    is_exported: bool  # the model is a PyTorch module


def choose_adapters(models: Sequence[ModelProto], found: Initializers, wishes: Wishes) -> tuple[Adapters, set[str]]:
    """Returns the adapters, and the weights that train in full.

    `models` are the graph that trains, in which `found` was found, and any other graph of the same model.
    """
    layers, trained = _layers(models, found, wishes)
    tables, whole_tables = _tables(models, found, wishes, {*layers, *trained})
    tokens, lora = wishes.roles.untrained_tokens if wishes.roles and (tables or whole_tables) else [], wishes.lora
    return Adapters(layers, lora.alpha / lora.rank, lora.dropout, tokens, tables), trained | whole_tables


def layers_to_quantize(models: Sequence[ModelProto], found: Initializers, roles: Roles | None) -> dict[str, bool]:
    """Returns the linear layers but the head, and whether each is [outputs, inputs]."""
    layers, _ = _linear_layers(models, found, roles)
    head = _head(models, found, layers, roles)
    return {name: each.has_outputs_first for name, each in layers.items() if name not in head}


def _head(
    models: Sequence[ModelProto], found: Initializers, layers: Mapping[str, LinearWeight], roles: Roles | None
) -> set[str]:
    return set(roles.head) if roles else last_layers(models[0], layers, found.matrices)


def _layers(models: Sequence[ModelProto], found: Initializers, wishes: Wishes) -> tuple[dict[str, bool], set[str]]:
    if own := list(filter(is_adapter, found.floats)):
        raise UserError(
            f"The model has adapters of its own, such as '{own[0]}'. Merge them first, or leave out `lora`."
        )
    roles = wishes.roles
    trained = found.named_to_train(wishes.weights_to_train)
    frozen = found.named_to_freeze(wishes.weights_not_to_train)
    layers, objections = _linear_layers(models, found, roles)
    head = _head(models, found, layers, roles)
    experts = _experts(models, found)
    if wishes.lora.targets:
        targets = {name for pattern in wishes.lora.targets for name in _named(pattern, layers, experts, objections)}
        if wishes.lora.dropout and not targets.isdisjoint(experts):
            raise UserError(
                f"{show('lora.dropout', wishes.lora.dropout)} cannot apply to a mixture's experts, and PEFT would not "
                "load such an adapter. Remove it, or leave the experts out of `lora.targets`."
            )
        _refuse_conflicts(targets, {"weights_to_train": trained, "weights_not_to_train": frozen})
    else:
        # A parameter that a factory has frozen looks like a buffer, but for its name.
        targets = {name for name in layers if name in found.learnt or name.endswith("weight")} - head - trained - frozen
    if not targets:
        advice = f"Name some in `lora.targets`: it has {list_some(layers, 4)}" if layers else "Leave out `lora`"
        raise UserError(
            "`lora` finds no linear layer to adapt, apart from the head and what `weights_to_train` or "
            f"`weights_not_to_train` names. {advice}."
        )
    if roles:
        trained |= set(roles.of_the_task).intersection(found.weights) - frozen
    elif wishes.is_exported and (undecided := head.intersection(found.weights) - targets - trained - frozen):
        logger.warning(
            "The head, %s, stays frozen under `lora`. If the factory makes a new one, name it in `weights_to_train`. "
            "If not, naming it in `weights_not_to_train` ends this warning.",
            list_some(sorted(undecided), 3),
        )
    return {name: each.has_outputs_first for name, each in (layers | experts).items() if name in targets}, trained


def _tables(
    models: Sequence[ModelProto], found: Initializers, wishes: Wishes, changing: Collection[str]
) -> tuple[list[str], set[str]]:
    """Returns the tables in which the rows of untrained tokens train, and those that must train in full for that.

    The weights in `changing` train already, or have an adapter.
    """
    if not (wishes.roles and (tokens := wishes.roles.untrained_tokens)):
        return [], set()
    settled = {*changing, *found.named_to_freeze(wishes.weights_not_to_train)}
    tables = [name for name in wishes.roles.tables if name in found.candidates and name not in settled]
    if tables:
        logger.info("These tokens are new or untrained, so their rows train too: %s.", list_some(map(str, tokens)))
    # With more tokens than the table is wide, their scores would take longer than the whole output layer.
    few = [name for name in tables if len(tokens) <= found.floats[name].dims[1]]
    by_rows = [name for name in few if all(uses_of_table(Links(model), name) is not None for model in models)]
    return by_rows, set(tables).difference(by_rows)


def _linear_layers(
    models: Sequence[ModelProto], found: Initializers, roles: Roles | None
) -> tuple[dict[str, LinearWeight], dict[str, str]]:
    """Returns the weights that can get an adapter, and for each other one why it cannot."""
    layers, objections, all_links = {}, {}, list(map(Links, models))
    for name in found.candidates:
        if len(found.floats[name].dims) != 2 or 0 in found.floats[name].dims:
            objections[name] = "it is no matrix"
            continue
        first, *others = (linear_weight(links, name) for links in all_links)
        if isinstance(first, str):
            objections[name] = first
        elif any(isinstance(x, str) or (x.products and x.has_outputs_first != first.has_outputs_first) for x in others):
            objections[name] = "evaluation mode uses it in another way"
        elif roles and name in roles.of_the_task:
            objections[name] = "it belongs to the task's head, which trains in full anyway"
        elif roles and name not in roles.adaptable:
            objections[name] = "PEFT loads no adapter for its module"
        else:
            layers[name] = first
    return layers, objections


def _experts(models: Sequence[ModelProto], found: Initializers) -> dict[str, LinearWeight]:
    """Returns the stacks of a mixture's matrices that can get an adapter."""
    first, *others = map(expert_weights, models)
    names = (name for name in found.candidates if name in first and len(found.floats[name].dims) == 3)
    return {name: first[name] for name in names if all(name in each for each in others)}


def _named(pattern: str, layers: Collection[str], experts: Collection[str], objections: Mapping[str, str]) -> list[str]:
    """A pattern may also name a module, or the end of a module's name, as PEFT's `q_proj` does.

    Experts' adapters are many times as large as the others. So only a pattern that names no linear layer selects them.
    """
    globs = [pattern, f"{pattern}.weight", f"*.{pattern}.weight"]

    def is_named(name: str) -> bool:
        return name == pattern or any(fnmatchcase(name, glob) for glob in globs)

    if named := list(filter(is_named, layers)):
        return named
    of_experts = [pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"]
    if named := [name for name in experts if any(fnmatchcase(name, glob) for glob in of_experts)]:
        return named
    setting = show("lora.targets", pattern)
    if other := next(filter(is_named, objections), None):
        raise UserError(
            f"{setting} names '{other}', which cannot get an adapter: {objections[other]}. "
            "Name only linear layers there. `weights_to_train` names what is to train in full."
        )
    kinds = [name.removesuffix(".weight").rpartition(".")[2] for name in layers if name.endswith(".weight")]
    kinds += [kind for name in experts for kind in name.split(".")[-2:]]
    choices = [*layers, *experts] if "." in pattern or not kinds else dict.fromkeys(kinds)
    advice = suggest(pattern, choices) if layers else "It has no linear layer, so leave out `lora`."
    raise UserError(f"{setting} matches no weight of the model. {advice}")


def _refuse_conflicts(targets: set[str], named_by: Mapping[str, set[str]]) -> None:
    for key, named in named_by.items():
        if both := sorted(targets & named):
            raise UserError(
                f"`lora.targets` and `{key}` both name {list_some(both, 3)}. A weight gets an adapter, or trains in "
                "full, or stays as it is. Leave it out of one of them."
            )
