"""Turns a PyTorch factory or a Hugging Face model into an ONNX model."""

import logging
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ortsweep.capture import huggingface
from ortsweep.capture.blueprint import write_blueprint
from ortsweep.capture.from_data import pair_inputs
from ortsweep.capture.independence import independence_of
from ortsweep.capture.lazy_weights import make_real
from ortsweep.capture.miniature import is_made_alike, miniatures_of
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.pytorch import Exported, to_onnx, to_onnx_like
from ortsweep.capture.reusing import Terms
from ortsweep.capture.source import Source, blamed_on, build_source, culprit_of
from ortsweep.capture.token_limits import TokenLimits
from ortsweep.config.tasks import TASKS
from ortsweep.data.model_config import most_tokens
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.exported import INDEPENDENCE_KEY, write_metadata
from ortsweep.machine import require_memory
from ortsweep.runtime.torch.heap import returning_tensors_at_once

logger = logging.getLogger(__name__)


@returning_tensors_at_once()
def export_factory(options: ExportOptions, shards: Shards) -> Exported:
    """Builds the model, and traces it on the first training samples."""
    source = build_source(options, shards)
    with _exporting(options, source):
        return to_onnx(source)


@returning_tensors_at_once()
def export_pretrained(options: ExportOptions, shards: Shards, blueprint: Path) -> tuple[Exported, Terms]:
    """The same for a Hugging Face model, which also leaves its blueprint in the folder of that name."""
    source, limits = build_source(options, shards), None
    module = source.module
    assert options.pretrained and isinstance(module, huggingface.Wrapper)
    with _exporting(options, source):
        if isinstance(module, huggingface.Logits):
            limits = _limits_of(module, options, shards)
            limits.check(options.pretrained, shards)
            if not TASKS[str(options.model.task)].predicts_next_token and ATTENTION_MASK not in source.inputs:
                logger.warning("The data has no tensor '%s', so the model attends to any padding.", ATTENTION_MASK)
        exported = _by_miniature(source, options) or _in_full(source, options)
    vocabulary = write_blueprint(module, {each.name for each in exported.model.graph.initializer}, options, blueprint)
    return exported, Terms(module.is_seeded, limits, vocabulary, sorted(module.fresh))


def _by_miniature(source: Source, options: ExportOptions) -> Exported | None:
    """Reads none of the model's matrices. Returns None if no miniature can stand for it."""
    assert isinstance(source.module, huggingface.Wrapper)
    for small in miniatures_of(source):
        assert isinstance(small.module, huggingface.Wrapper)
        checked = _checked(small, options)
        if checked.findings.state or any(re.search(r"\.\d+\.", name) for name in checked.findings.scratch):
            return None  # each layer has its own
        vocabulary = small.module.pretrained.get_input_embeddings().num_embeddings
        write_metadata(checked.model, INDEPENDENCE_KEY, independence_of(small, vocabulary))
        source.module.adds_to_loss = small.module.adds_to_loss
        if is_made_alike((exported := to_onnx_like(source, checked)).model, checked.model):
            return exported
    return None


def _in_full(source: Source, options: ExportOptions) -> Exported:
    size = sum(each.nbytes for each in source.module.parameters())
    require_memory(size, f"No miniature stands for {options.pretrained}, so its export", "Use a larger machine for it.")
    make_real(source.module)
    return _checked(source, options)


def _checked(source: Source, options: ExportOptions) -> Exported:
    module, short = source.module, source.for_trial_runs().inputs
    assert options.pretrained and isinstance(module, huggingface.Wrapper)
    if isinstance(module, huggingface.Logits):
        huggingface.keep_own_loss(module, short)
    huggingface.check_arguments(options.model, module, [short, source.inputs])
    huggingface.check_behaviour(options.pretrained, module, short)
    return to_onnx(source)


def _limits_of(module: huggingface.Logits, options: ExportOptions, shards: Shards) -> TokenLimits:
    pairs = pair_inputs([*module.task.inputs], module.optional_inputs(), shards, options.input_name_map)
    model = module.pretrained
    return TokenLimits(pairs[INPUT_IDS], model.get_input_embeddings().num_embeddings, _usable_positions(model))


def _usable_positions(model: Any) -> int:
    """RoBERTa and its kin use only the rows of their table that come after the padding token's."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    positions, padding = most_tokens(model.config, "encoder"), getattr(table, "padding_idx", None)
    return positions if padding is None or not positions else int(positions - padding - 1)


def _exporting(options: ExportOptions, source: Source) -> AbstractContextManager[None]:
    outline = {key: f"{value.dtype} {list(value.shape)}" for key, value in source.inputs.items()}
    return blamed_on(culprit_of(options), f"could not be exported with the inputs {outline}")
