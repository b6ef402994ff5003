"""Turns a PyTorch factory or a Hugging Face model into an ONNX file."""

from pathlib import Path

from ortsweep.capture import huggingface
from ortsweep.capture.blueprint import write_blueprint
from ortsweep.capture.from_data import highest_value, pair_inputs
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.pytorch import Exported, to_onnx
from ortsweep.capture.source import blamed_on, build_source, culprit_of
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.runtime.torch.heap import returning_tensors_at_once


@returning_tensors_at_once()
def export_model(options: ExportOptions, train_shards: Path, blueprint: Path | None = None) -> Exported:
    """Builds or loads the model, and traces it on the first training samples.

    A Hugging Face model also leaves its blueprint in the folder of that name.
    """
    shards = Shards(train_shards)
    source = build_source(options, shards)
    module = source.module
    outline = {key: f"{value.dtype} {list(value.shape)}" for key, value in source.inputs.items()}
    with blamed_on(culprit_of(options), f"could not be exported with the inputs {outline}"):
        if options.pretrained and isinstance(module, huggingface.Wrapper):
            if isinstance(module, huggingface.Logits):
                pairs = pair_inputs([*module.task.inputs], module.optional_inputs(), shards, options.input_name_map)
                highest = highest_value(shards, pairs[INPUT_IDS])
                huggingface.check_tokens(options.pretrained, options.model, module, source.inputs, highest)
            short = source.for_trial_runs().inputs
            if isinstance(module, huggingface.Logits):
                huggingface.keep_own_loss(module, short)
            huggingface.check_arguments(options.model, module, [short, source.inputs])
            huggingface.check_behaviour(options.pretrained, module, short)
        exported = to_onnx(source)
    if blueprint and options.pretrained and isinstance(module, huggingface.Wrapper):
        write_blueprint(module, {each.name for each in exported.model.graph.initializer}, options, shards, blueprint)
    return exported
