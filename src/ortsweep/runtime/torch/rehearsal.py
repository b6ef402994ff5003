"""Runs a translated graph on fake tensors, which have shapes and strides but no values."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from ortsweep.runtime.torch.operators.registry import tracing
from ortsweep.runtime.torch.translate import ON_HOST, Translation


class Rehearsal:
    """Makes fake tensors, and calls operators on them."""

    def __init__(self) -> None:
        self._mode = active_fake_mode() or FakeTensorMode(allow_non_fake_inputs=True)

    @contextmanager
    def faking(self) -> Iterator[None]:
        with self._mode, tracing():
            yield

    def like(self, x: Tensor) -> Tensor:
        with self._mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    def run(
        self, translation: Translation, fed: Sequence[Tensor], only: Collection[fx.Node] | None = None
    ) -> dict[fx.Node, Any]:
        """Returns each node's result. What the host computes from shapes is real."""
        inputs, found = iter([*fed, *translation.bound]), dict[fx.Node, Any]()
        for node in translation.module.graph.nodes:
            given = next(inputs) if node.op == "placeholder" else None
            if only is not None and node not in only:
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
            if given is not None:
                found[node] = self.like(given)
            elif node.op == "output":
                found[node] = args[0]
            elif node.meta.get(ON_HOST):
                found[node] = node.target(*args)
            else:
                if any(each.meta.get(ON_HOST) for each in node.all_input_nodes):
                    args = tree_map_only(Tensor, self._as_fake, args)
                with self.faking():
                    found[node] = node.target(*args, **kwargs)
        return found

    def _as_fake(self, x: Tensor) -> Tensor:
        return x if self._mode.is_our_fake(x) else self.like(x)


def upload_ahead(translation: Translation, fed: Sequence[Tensor]) -> list[Any]:
    """Has the host compute and upload all that follows from the shapes of these inputs, and returns it.

    The next run with those shapes then uploads nothing.
    """
    needed: set[fx.Node] = set()
    for node in reversed(translation.module.graph.nodes):
        if node.meta.get(ON_HOST) == "tensors" or node in needed:
            needed.update([node, *node.all_input_nodes])
    found = Rehearsal().run(translation, fed, needed)
    return [value for node, value in found.items() if node.meta.get(ON_HOST) == "tensors"]
