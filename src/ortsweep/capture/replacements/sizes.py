"""Functions that are given a tensor's size where ONNX takes only a constant. In a trace, a size is a tensor too."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_IGNORED = -100
_WITH_IGNORE_INDEX = (functional.cross_entropy, functional.nll_loss)
_POOLS = [f"{kind}_pool{axes}d" for kind in ("avg", "max", "lp") for axes in (1, 2, 3)]
_OF_LAYERS = [*_POOLS, *(f"{name}_with_indices" for name in _POOLS), "layer_norm", "group_norm", "local_response_norm"]
_OF_LAYERS += ["unfold", "pixel_shuffle", "pixel_unshuffle", "leaky_relu", "elu", "celu", "hardtanh", "threshold"]
_OF_TENSORS = ["unfold", "diagonal", "norm", "var", "std", "var_mean", "std_mean", "softmax", "log_softmax"]
# After its first argument, none of these takes a tensor without axes. So any such is a size.
_WITH_CONSTANTS = {
    getattr(owner, name)
    for owner in (functional, torch, Tensor)
    for name in (*_OF_LAYERS, *_OF_TENSORS)
    if hasattr(owner, name)
}


def with_sizes_as_constants(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments in a form that can be exported.

    A size that becomes a number holds for one shape alone. If another batch size or length would change it, the
    export's checks and the guard find that, as they do after `int(size)`.
    """
    if function in _WITH_IGNORE_INDEX and isinstance(ignored := kwargs.get("ignore_index"), Tensor):
        scores, target = args  # this one can stay a symbol, as it must in transformers' question answering
        target = target if target.is_floating_point() else target.masked_fill(target == ignored, _IGNORED)
        return (scores, target), kwargs | {"ignore_index": _IGNORED}
    if function is functional.interpolate:
        return args, kwargs | {"scale_factor": _as_numbers(kwargs["scale_factor"])}
    if function in _WITH_CONSTANTS and args:
        return (args[0], *map(_as_numbers, args[1:])), {name: _as_numbers(each) for name, each in kwargs.items()}
    return args, kwargs


def _as_numbers(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_as_numbers, value))
    return value.item() if isinstance(value, Tensor) and not value.ndim and not value.requires_grad else value
