"""Merges a PEFT adapter that lies beside a pretrained model's weights, since transformers loads both."""

import logging
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any
from unittest import mock

from ortsweep.errors import UserError, first_line
from ortsweep.store.pretrained import ADAPTER_CONFIG, Pretrained

logger = logging.getLogger(__name__)


def loading_no_adapter(transformers: ModuleType) -> AbstractContextManager[Any]:
    """transformers would rename the adapted weights, and report only on the adapter's."""
    return mock.patch.object(
        transformers.modeling_utils, "maybe_load_adapters", lambda path, *_, **__: (None, path, {})
    )


def merge_adapter(source: Pretrained, model: Any) -> tuple[Any, set[str]]:
    """Returns the model with its folder's adapter added to its weights, and the modules that the adapter replaces."""
    if not source.has_adapter:
        return model, set()
    remedy = f"To train the model without it, remove {ADAPTER_CONFIG} from a copy of the folder."
    try:
        import peft
    except ImportError:
        raise UserError(f"{source} has a PEFT adapter beside its weights. Install peft. {remedy}") from None
    trains = {name: weight.requires_grad for name, weight in model.named_parameters()}
    try:
        adapted = peft.PeftModel.from_pretrained(model, source.folder)
        whole, merged = set(adapted.modules_to_save or ()), adapted.merge_and_unload()
    except Exception as error:
        raise UserError(f"The PEFT adapter in {source} cannot be merged ({first_line(error)}). {remedy}") from None
    for name, weight in merged.named_parameters():
        weight.requires_grad_(trains.get(name, True))  # PEFT has frozen them
    logger.info("The PEFT adapter beside the weights of %s is merged into them.", source)
    return merged, whole
