"""Traces a PyTorch module into an ONNX graph that keeps every weight's name."""

import io
import json
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx
import torch

from ortsweep.ir.dims import BATCH
from ortsweep.ir.edit import OPSET
from ortsweep.ir.program import PARAMETERS_KEY

logger = logging.getLogger(__name__)


@contextmanager
def _padding_rows_frozen(module: torch.nn.Module, log_level: int) -> Iterator[None]:
    """PyTorch gives an embedding's `padding_idx` no gradient, and ONNX does. Masking a row of zeros restores that."""

    def mask(embedding: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        (tokens,) = *args, *kwargs.values()
        return output * (tokens != embedding.padding_idx).unsqueeze(-1).to(output.dtype)

    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.nn.Embedding) or part.padding_idx is None or not part.weight.requires_grad:
                continue
            is_plain = type(part).forward is torch.nn.Embedding.forward and uses[id(part.weight)] == 1
            if is_plain and not part.weight[part.padding_idx].any():
                hooks.enter_context(part.register_forward_hook(mask, with_kwargs=True))
            else:
                logger.log(
                    log_level, "Unlike in PyTorch, the row `padding_idx` of '%s' is trained if it is used.", name
                )
        yield


def to_onnx(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], doubts_log_level: int = logging.WARNING
) -> onnx.ModelProto:
    """Traces the module in training mode, with the first axis of each input as a batch of any size.

    The model's metadata lists the weights that require a gradient. The tracer's warnings get `doubts_log_level`.
    """
    # Tracing runs the module, which moves BatchNorm's statistics.
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    serialized = io.BytesIO()
    with _padding_rows_frozen(module, doubts_log_level), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        # PyTorch's own layers check their inputs' sizes in Python, which is harmless and not the user's to mend.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.nn\.")
        # The newer exporter, constant folding and eval mode each merge or rename weights.
        torch.onnx.export(
            module.train(),
            (),
            serialized,  # type: ignore[arg-type]
            kwargs=inputs,
            dynamo=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.TRAINING,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={name: {0: str(BATCH)} for name in inputs},
        )
    for warning in caught:
        if warning.category is torch.jit.TracerWarning:
            logger.log(doubts_log_level, "%s, line %d: %s", warning.filename, warning.lineno, warning.message)

    model = onnx.load_from_string(serialized.getvalue())
    for initializer in model.graph.initializer:
        if initializer.name in buffers:
            initializer.CopyFrom(onnx.numpy_helper.from_array(buffers[initializer.name].numpy(), initializer.name))
    named = module.named_parameters(remove_duplicate=False)
    trained = [name for name, weight in named if weight.requires_grad]
    model.metadata_props.add(key=PARAMETERS_KEY, value=json.dumps(trained))
    return model
