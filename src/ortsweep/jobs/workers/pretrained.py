"""Importing this imports what the jobs before a Hugging Face model's training need."""

import importlib
from contextlib import suppress

from ortsweep.data.hub import import_transformers

_MODULES = (
    *("transformers.models.auto.tokenization_auto", "transformers.modeling_utils", "transformers.generation"),
    *("transformers.masking_utils", "transformers.modeling_layers", "transformers.processing_utils"),
    *("transformers.generation.utils", "ortsweep.capture.exporter"),
)

with suppress(Exception):  # the job that needs a package says what is wrong with it
    import_transformers("A Hugging Face model")
    for module in _MODULES:
        importlib.import_module(module)
