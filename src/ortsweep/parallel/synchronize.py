"""Averaging gradients by hand, for a training loop of one's own."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ortsweep.parallel.backends.base import Backend


@torch.no_grad()
def synchronize_gradients(
    tensors: Iterable[Tensor], backend: Backend, minimum_parameter_group_size: int = 2**20
) -> None:
    """Replaces each gradient with its mean over the ranks, which all pass the same shapes in the same order.

    A parameter, or any tensor that requires a gradient, stands for its `grad`, and a missing one for zeros. Frozen
    parameters are passed over. Any other tensor is a gradient itself.
    """
    if minimum_parameter_group_size < 1:
        raise ValueError(f"minimum_parameter_group_size must be positive, not {minimum_parameter_group_size}.")
    alike: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        if (gradient := _gradient_of(tensor)) is not None:
            alike[gradient.dtype, gradient.device].append(gradient)
    if backend.size == 1:
        return
    for gradients in alike.values():
        bucket, elements = [], 0
        for number, gradient in enumerate(gradients, 1):
            bucket.append(gradient)
            elements += gradient.numel()
            if elements >= minimum_parameter_group_size or number == len(gradients):
                _average(bucket, backend)
                bucket, elements = [], 0


def _gradient_of(tensor: Tensor) -> Tensor | None:
    if tensor.requires_grad:
        # Another rank may have used a parameter that this one did not.
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
        tensor = tensor.grad
    elif isinstance(tensor, torch.nn.Parameter):
        return None
    if tensor.layout != torch.strided or not tensor.is_floating_point():
        raise ValueError(f"Only dense floating-point gradients can be averaged, not {tensor.layout} {tensor.dtype}.")
    return tensor


def _average(gradients: list[Tensor], backend: Backend) -> None:
    # Divided first, since a sum of float16 gradients may overflow where their mean does not.
    message = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(backend.size)
    backend.all_reduce(message)
    for gradient, mean in zip(gradients, message.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient))
