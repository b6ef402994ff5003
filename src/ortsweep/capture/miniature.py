"""A small model of the same class as a large one, on which the export's checks take no time.

What those checks find is a matter of the model's code, and not of its width or its weights. The miniature stands for
the model only if both prove to be made of the same operators.
"""

import copy
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto

from ortsweep.capture.huggingface import Logits
from ortsweep.capture.source import Source
from ortsweep.errors import first_line

logger = logging.getLogger(__name__)

FEWEST_WEIGHTS = 20_000_000  # a smaller model is checked itself
_TOKENS, _LAYERS = 512, 2
_DEPTHS = re.compile(r"(^|_)(n|num)_(?!.*(shared|dense|window))\w*layers?$|^(en|de)coder_layers$")
_HEADS = re.compile(r"(^|_)(n|num)_heads?$|(num|encoder|decoder)_attention_heads$")
_WIDTHS = re.compile(r"intermediate_size|ffn_dim$|^d_ff$|^n_inner$|^hidden_dim$|ffn_hidden_size$")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def miniatures_of(source: Source) -> Iterator[Source]:
    """Yields a narrow and shallow one, and then one with all layers. It leaves out any that does not run."""
    module = source.module
    if not isinstance(module, Logits) or sum(each.numel() for each in module.parameters()) < FEWEST_WEIGHTS:
        return
    inputs = {name: x % _TOKENS if name.endswith("input_ids") else x for name, x in source.inputs.items()}
    for is_shallow in (True, False):
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(0)
                small = replace(
                    source, module=module.around(_shrunk(module.pretrained.config, is_shallow)), inputs=inputs
                )
                for matrix in (each for each in small.module.parameters() if each.ndim == 2):
                    matrix.normal_(0, 1 / math.sqrt(max(matrix.shape)))  # so that attention depends on its keys
                short = small.for_trial_runs()
                short.run(short.inputs, training=False)
        except Exception as error:  # a config's sizes may depend on each other in any way
            logger.info("A miniature of the model does not run: %s", first_line(error))
        else:
            yield small


def _shrunk(config: Any, is_shallow: bool) -> Any:
    config = copy.deepcopy(config)
    for part in {id(each): each for each in (config, config.get_text_config())}.values():
        settings = vars(part)
        for key, value in settings.items():
            if key.endswith(("token_id", "token_ids")) and isinstance(value, int | list):
                settings[key] = value % _TOKENS if isinstance(value, int) else [each % _TOKENS for each in value]
            elif "vocab_size" in key and isinstance(value, int):
                settings[key] = min(value, _TOKENS)
        _narrow(part)
        _keep_few_experts(settings)
        for key in (
            key for key, value in settings.items() if is_shallow and _DEPTHS.search(key) and type(value) is int
        ):
            _keep_first_layers(settings, key)
    return config


def _narrow(config: Any) -> None:
    """Each head keeps its width, and grouped queries stay grouped."""
    settings, heads = vars(config), getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or not isinstance(width := getattr(config, "hidden_size", None), int):
        return
    groups = settings.get("num_key_value_heads") or heads
    fewer = 4 if 1 < groups < heads else 2
    if fewer < heads and not width * fewer % heads:
        config.hidden_size = width = width * fewer // heads
        settings.update({key: fewer for key, value in settings.items() if _HEADS.search(key) and value == heads})
        settings.update({"num_key_value_heads": min(groups, 2)} if settings.get("num_key_value_heads") else {})
    settings.update({key: min(x, 2 * width) for key, x in settings.items() if _WIDTHS.search(key) and type(x) is int})


def _keep_few_experts(settings: dict[str, Any]) -> None:
    """Twice as many as a token takes, in each group of them. In PyTorch every expert runs on every token here."""
    if picks := settings.get("num_experts_per_tok"):
        enough = 2 * picks * (settings.get("n_group") or 1)
        settings.update({key: min(settings[key], enough) for key in _EXPERTS if type(settings.get(key)) is int})


def _keep_first_layers(settings: dict[str, Any], depth: str) -> None:
    """As many as it takes for each kind of layer to be there."""
    for_each = {key: x for key, x in settings.items() if isinstance(x, list | tuple) and len(x) == settings[depth]}
    kinds = [*zip(*(map(repr, each) for each in for_each.values()), strict=True)]
    settings[depth] = kept = min(settings[depth], max([_LAYERS, *(kinds.index(each) + 1 for each in kinds)]))
    settings.update({key: each[:kept] for key, each in for_each.items()})


def is_made_alike(one: ModelProto, other: ModelProto) -> bool:
    """Whether each kind of module has the same operators in both graphs."""

    def kinds(model: ModelProto) -> set[tuple[str, str]]:
        nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
        computing = (node for node in nodes if node.op_type not in ("Constant", "Identity"))
        return {(re.sub(r"_?\d+", "", node.name.rpartition("/")[0]), node.op_type) for node in computing}

    if differing := kinds(one) ^ kinds(other):
        logger.info("A miniature differs from the model, such as in %s/%s.", *min(differing))
    return not differing
