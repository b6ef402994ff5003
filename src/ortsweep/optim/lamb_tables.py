"""The tables of `Lamb`, whose tensors belong to the user and may change between any two steps.

Making and checking tables takes the host longer than a step takes a GPU. So they are kept for as long as one native
call finds the same layout, and only the gradients' addresses, which autograd moves, are brought up to date.
"""

from collections import defaultdict
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortsweep.optim.kernels import Kernels
from ortsweep.optim.native import NativeKernels
from ortsweep.optim.table import TensorTable

State = dict[Tensor, dict[str, Any]]
_MOMENTS = "exp_avg", "exp_avg_sq"


class _Layout(NamedTuple):
    """All that the tables depend on, but for the gradients' addresses."""

    groups: list[int]  # their sizes
    params: list[int]  # their ids
    owners: list[int]  # the ids of the state's keys, in the order of its moments
    stream: int  # torch hands a table's memory out again in the order of the stream that it was made on
    tensors: Tensor

    def equals(self, other: "_Layout") -> bool:
        return self[:-1] == other[:-1] and torch.equal(self.tensors, other.tensors)


class LambTables:
    """One table for each group and combination of types. Between steps they keep no tensor alive."""

    def __init__(self) -> None:
        self._made_for: _Layout | None = None
        self._tables: list[list[TensorTable]] = []
        self._members: list[list[int]] = []  # each table's parameters, by their places among all
        self._misfits: list[int] = []  # the gradients that are not laid out like their parameters
        self._sizes: list[int] = []  # of the gradients, in bytes
        self._addresses: list[int] = []

    def for_step(
        self, groups: list[list[Tensor]], params: list[Tensor], state: State, kernels: Kernels
    ) -> tuple[list[list[TensorTable]], dict[int, Tensor]]:
        """Returns each group's tables, and any copies of gradients, which the caller holds until it has launched.

        `groups` has the parameters that have gradients, and `params` has the same in one list.
        """
        # Plain torch needs the tensors themselves, and a CUDA graph needs tables that no later step replaces.
        if not isinstance(kernels, NativeKernels) or (params[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return LambTables()._make(groups, params, state)
        found, addresses = _describe(groups, params, state, kernels)
        if self._made_for is None or not self._made_for.equals(found):
            self._made_for = None
            tables, copies = self._make(groups, params, state)
            for table in chain.from_iterable(tables):
                table.release_tensors()
            self._made_for, _ = _describe(groups, params, state, kernels)  # which now has every moment
            return tables, copies
        if addresses == self._addresses and not self._misfits:
            return self._tables, {}
        self._addresses = []  # in case an error leaves only some tables moved
        copies = self._copy_unusable_gradients(params, addresses)
        for table, members in zip(chain.from_iterable(self._tables), self._members, strict=True):
            table.move_gradients([addresses[place] for place in members])
        self._addresses = addresses
        return self._tables, copies

    def _make(
        self, groups: list[list[Tensor]], params: list[Tensor], state: State
    ) -> tuple[list[list[TensorTable]], dict[int, Tensor]]:
        gradients = list(map(_gradient, params))
        _check(params)
        self._misfits = [place for place, param in enumerate(params) if not _is_laid_out_like(param, gradients[place])]
        self._sizes = [gradient.nbytes for gradient in gradients]
        self._addresses = [gradient.data_ptr() for gradient in gradients]
        copies = self._copy_unusable_gradients(params, self._addresses)
        rows = [_row(param, copies.get(place, gradients[place]), state) for place, param in enumerate(params)]
        self._tables, self._members, places = [], [], count()
        for group in groups:
            alike = defaultdict(list)
            for place in islice(places, len(group)):
                alike[params[place].dtype, gradients[place].dtype].append(place)
            self._members += alike.values()
            self._tables.append([_table([rows[place] for place in members]) for members in alike.values()])
        return self._tables, copies

    def _copy_unusable_gradients(self, params: list[Tensor], addresses: list[int]) -> dict[int, Tensor]:
        """Returns copies of those that the kernels cannot overwrite as they are, and puts them into `addresses`."""
        copies = {}

        def copy(place: int) -> None:
            copies[place] = _copy_laid_out_like(params[place], _gradient(params[place]))
            addresses[place] = copies[place].data_ptr()

        for place in self._misfits:
            copy(place)
        # Autograd can hand the same memory to two parameters, as when views of both are added.
        end = 0
        for place in sorted(range(len(addresses)), key=addresses.__getitem__):
            if addresses[place] < end:
                copy(place)
            else:
                end = addresses[place] + self._sizes[place]
        return copies


def _describe(
    groups: list[list[Tensor]], params: list[Tensor], state: State, kernels: NativeKernels
) -> tuple[_Layout, list[int]]:
    # The state is read in its own order, since a tensor's hash is slow.
    moments = [own[name] for name in _MOMENTS for own in state.values() if name in own]
    tensors, addresses = kernels.describe(params, moments)
    stream = kernels.stream(params[0].device)
    return _Layout(list(map(len, groups)), list(map(id, params)), list(map(id, state)), stream, tensors), addresses


def _gradient(param: Tensor) -> Tensor:
    if param.grad is None or param.grad.layout is not torch.strided:
        raise ValueError("Lamb needs dense gradients. Create embeddings with sparse=False.")
    return param.grad


def _check(params: list[Tensor]) -> None:
    if len({param.device for param in params}) > 1:
        raise ValueError("Lamb needs all its parameters on one device. Use one optimizer per device.")
    if len(set(map(id, params))) < len(params):
        raise ValueError("A parameter is listed twice. Give Lamb each one once.")


def _row(param: Tensor, gradient: Tensor, state: State) -> tuple[Tensor, ...]:
    """A parameter, its gradient and its moments, as contiguous views also if it is transposed or channels-last."""
    own = state[param]
    for name in _MOMENTS:
        if name not in own:
            own[name] = torch.zeros_like(param)
        elif not _is_laid_out_like(param, own[name]):
            own[name] = _copy_laid_out_like(param, own[name])
    row = param, gradient, *(own[name] for name in _MOMENTS)
    if param.is_contiguous():
        return row
    order = sorted(range(param.dim()), key=param.stride, reverse=True)
    return tuple(tensor.permute(order) for tensor in row)


def _table(rows: list[tuple[Tensor, ...]]) -> TensorTable:
    weights, scratch, first, second = zip(*rows, strict=True)
    return TensorTable(
        weights=weights, gradients=scratch, directions=scratch, first_moments=first, second_moments=second
    )


def _is_laid_out_like(param: Tensor, tensor: Tensor) -> bool:
    if tensor.shape != param.shape:
        raise ValueError(f"State of shape {tuple(tensor.shape)} does not fit a parameter of {tuple(param.shape)}.")
    return tensor.stride() == param.stride()


def _copy_laid_out_like(param: Tensor, tensor: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)
