"""A rank's parts of tensors, and bringing them and small values together from all ranks."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ortsweep.checkpoint.places import Place, assembled
from ortsweep.parallel.backends.base import Backend


class Piece(NamedTuple):
    place: Place
    values: Tensor  # flat

    def load(self, whole: np.ndarray) -> None:
        if self.values.is_cuda or self.values.dtype == torch.bfloat16:
            self.values.copy_(torch.tensor(self.place.take(whole)))
        else:
            self.values.numpy()[:] = self.place.take(whole)

    def array(self) -> np.ndarray:
        """May be a view of live memory. numpy has no bfloat16, which float32 holds exactly."""
        return self.values.cpu().float().numpy()


def exchanged(group: Backend, value: Any) -> list[Any]:
    """Every rank's value, as JSON carries it."""
    own = json.dumps(value).encode()
    sizes = torch.zeros(group.size, dtype=torch.int64)
    sizes[group.rank] = len(own)
    group.all_gather(sizes)
    text = torch.zeros(int(sizes.sum()), dtype=torch.uint8)
    parts = text.split(sizes.tolist())
    parts[group.rank].numpy()[:] = np.frombuffer(own, np.uint8)
    group.all_gather(text, sizes.tolist())
    return [json.loads(part.numpy().tobytes()) for part in parts]


def gathered(group: Backend, own: Mapping[str, Piece], names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Whole tensors on rank 0, one at a time, and nothing on the others. All ranks must run through it."""
    places = exchanged(group, {name: piece.place for name, piece in own.items()})
    for name in names:
        if group.rank:
            if name in own:
                group.send(own[name].values, 0)
                group.flush()  # or copies of all the tensors would wait here
            continue
        parts = [(own[name].place, own[name].array())] if name in own else []
        for rank in (rank for rank in range(1, group.size) if name in places[rank]):
            place = Place(*places[rank][name])
            group.receive(values := torch.empty(place.length), rank)
            parts.append((place, values.numpy()))
        yield name, assembled(parts)
