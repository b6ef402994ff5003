"""One rank's part of the weights that no optimizer changes, each in the form in which it is held."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from onnx import ModelProto, TensorProto
from torch import Tensor

from ortsweep.checkpoint.extent import Extent
from ortsweep.checkpoint.fragments import Fragment, viewed
from ortsweep.compiler.fingerprints import digest_of_values
from ortsweep.ir.hollow import reference_of, values_as_stored
from ortsweep.ir.packed import Packed
from ortsweep.ir.program import QUANTIZED, Program, half_copy, packed_parts
from ortsweep.ir.slicing import Slicing
from ortsweep.ir.stored_tensors import EIGHT_BITS, PACKED
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime import warm
from ortsweep.runtime.device import Machine
from ortsweep.runtime.narrow_weights import (
    Packing,
    narrow_only,
    read_narrow_weights,
    read_packed_weights,
    widen_at_each_use,
)
from ortsweep.runtime.onnxruntime.native_library import native_library
from ortsweep.runtime.segments import Segment
from ortsweep.runtime.torch import fp8_products
from ortsweep.training.flat import FlatBuffer, FlatLayout


class _Held(NamedTuple):
    fragments: dict[str, Fragment]  # of all but the packed ones
    tensors: dict[str, Tensor]  # those that need no gathering, by their keys
    sliced: dict[str, tuple[FlatBuffer, str]]  # the others, as `Gatherer` takes them


def identity_of(names: Iterable[str], find: Callable[[str], TensorProto]) -> list[object]:
    """Returns what is equal for weights with the same values, whichever files they are in."""
    found = ((name, find(name)) for name in names)
    return [(name, digest_of_values(x), getattr(reference_of(x), "is_transposed", False)) for name, x in found]


class RestingWeights:
    """Reads the weights `names`, whose initializers `find` returns. A graph reads each under one or two keys.

    `narrow_type` is that in which the products compute. With `is_sliced`, each replica holds one slice of them.
    With `streams`, nothing is held, and `along` reads a block's weights just before it runs.
    With `is_shared`, a worker holds them once for all of its jobs.
    """

    def __init__(
        self,
        names: Sequence[str],
        find: Callable[[str], TensorProto],
        program: Program,
        mesh: Mesh,
        device: torch.device,
        narrow_type: str | None = None,
        is_sliced: bool = False,
        streams: bool = False,
        is_shared: bool = False,
    ) -> None:
        self._find, self._program, self._tensor, self._device = find, program, mesh.tensor, device
        self._shapes, self.narrow_type = program.shapes | program.teacher, narrow_type
        self._rounded = narrow_only({name: self._shapes[name] for name in names}, narrow_type)
        stored = {name: program.narrow_forms.get(name, "float32") for name in names}
        self.forms = {
            x: form if form in PACKED or x not in self._rounded else str(narrow_type) for x, form in stored.items()
        }
        self._packings = {name: self._packing(name) for name, form in self.forms.items() if form in PACKED}
        self._weight_of = {key: name for name in names for key in self._keys(name)}

        self.is_shared = is_shared

        def load() -> _Held:
            held = self._load((mesh.data.rank, mesh.data.size) if is_sliced else (0, 1))
            if is_shared and device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # other streams will read them
            return held

        def key() -> object:
            return identity_of(names, find), [self._layout(name) for name in names], device

        if streams or not names:
            held = _Held({}, {}, {})
        else:
            held = warm.shared(frozenset(self.forms.values()), key, load) if is_shared else load()
        self.fragments, self.tensors, self.sliced = held

    def _keys(self, name: str) -> Sequence[str]:
        return (
            packed_parts(name)
            if name in self._packings
            else [name if self.forms[name] == "float32" else half_copy(name)]
        )

    def _extent(self, name: str, first: int = 0, length: int = 0) -> Extent:
        split = self._program.splits.get(name)
        return Extent(
            self._shapes[name], first, length, *((*split, self._tensor.rank, self._tensor.size) if split else ())
        )

    def _whole(self, name: str) -> tuple[Packed, bool, Slicing | None]:
        stored, split = reference_of(self._find(name)), self._program.splits.get(name)
        assert stored, "only a reference can be packed"
        return stored.packed(), stored.is_transposed, split and Slicing(split.axis ^ stored.is_transposed, split.turns)

    def _packing(self, name: str) -> Packing:
        whole, is_transposed, split = self._whole(name)
        if not split:
            return Packing(len(whole.scales), whole.block, whole.table.copy(), whole.shape, is_transposed)
        blocks, shape = whole.blocks_in_slice(split, self._tensor.size), split.shape(whole.shape, self._tensor.size)
        return Packing(blocks, shape[0] * shape[1] // blocks, whole.table.copy(), shape, is_transposed)

    def _layout(self, name: str) -> dict[str, tuple[torch.dtype, list[int]]]:
        if packing := self._packings.get(name):
            kinds = (torch.uint8, packing.shape_of_codes), (torch.float32, [packing.blocks, 1])
            return dict(zip(packed_parts(name), kinds, strict=True))
        return {self._keys(name)[0]: (getattr(torch, self.forms[name]), self._extent(name).slice_shape)}

    def _own(self, name: str) -> dict[str, Tensor]:
        """This tensor-parallel rank's part, in the stored type. It is the mapped file where it can be."""
        if name in self._packings:
            whole, _, split = self._whole(name)
            own = whole.sliced(split, self._tensor.rank, self._tensor.size) if split else whole
            return dict(zip(packed_parts(name), map(viewed, (own.codes, own.scales)), strict=True))
        return {self._keys(name)[0]: viewed(self._extent(name).slice_of(values_as_stored(self._find(name))))}

    def _load(self, owner: tuple[int, int]) -> _Held:
        """A user's file is copied from, since it may be overwritten during a trial. Ours is only ever replaced."""
        is_whole_on_host = self._device.type == "cpu" and owner[1] == 1
        mapped = {name for name in self._packings if is_whole_on_host and self._is_ours(name)}
        wanted = {key: each for name in self.forms if name not in mapped for key, each in self._layout(name).items()}
        fragments: dict[str, Fragment] = {}
        tensors: dict[str, Tensor] = {}
        buffers: dict[str, FlatBuffer] = {}
        for dtype in dict.fromkeys(dtype for dtype, _ in wanted.values()):
            shapes = {key: shape for key, (kind, shape) in wanted.items() if kind == dtype}
            buffers |= dict.fromkeys(shapes, FlatBuffer(FlatLayout(shapes, device=self._device), dtype, *owner))
        for name in self.forms:
            if name in mapped:
                tensors |= self._own(name)
            elif any(key in buffers[key].parts for key in self._keys(name)):
                for key, own in ((key, own) for key, own in self._own(name).items() if key in buffers[key].parts):
                    first, values = buffers[key].parts[key]
                    values.copy_(own.reshape(-1)[first : first + len(values)])
                    if name not in self._packings:
                        fragments[name] = Fragment(self._extent(name, first, len(values)), values)
        tensors |= {key: each.view(key) for key, each in buffers.items() if not each.is_sliced}
        return _Held(fragments, tensors, {key: (each, key) for key, each in buffers.items() if each.is_sliced})

    def _is_ours(self, name: str) -> bool:
        stored = reference_of(self._find(name))
        return bool(stored and stored.file.name == QUANTIZED)

    def along(self, segments: Sequence[Segment]) -> Iterator[Mapping[str, Tensor]]:
        """Yields the weights that each segment reads, from their files."""
        for segment in segments:
            found: dict[str, Tensor] = {}
            for name in {self._weight_of[key] for key in segment.weights if key in self._weight_of}:
                kinds = self._layout(name)
                found |= {
                    key: x.to(self._device, kinds[key][0]).view(kinds[key][1]) for key, x in self._own(name).items()
                }
            yield {key: found[key] for key in segment.weights if key in found}

    def fit(self, model: ModelProto, machine: Machine, undoes_rounding: bool = False) -> None:
        """Makes a graph read the weights as they are held. `multiply_in_fp8` explains `undoes_rounding`."""
        if self.narrow_type:
            read_narrow_weights(model, self._rounded, self.narrow_type)
        for form in {"bfloat16", "float16"}.intersection(self.forms.values()) if not self.narrow_type else ():
            read_narrow_weights(model, {name for name, each in self.forms.items() if each == form}, form)
        if self._multiplies_in_fp8(machine):
            in_fp8 = {name: each for name, each in self._packings.items() if self.forms[name] == EIGHT_BITS}
            fp8_products.multiply_in_fp8(model, in_fp8, undoes_rounding)
        if self._packings:
            natively = machine.executor == "onnxruntime" and not machine.gpu and native_library()
            read_packed_weights(model, self._packings, bool(natively))

    def _multiplies_in_fp8(self, machine: Machine) -> bool:
        is_wanted = EIGHT_BITS in self.forms.values() and self.narrow_type == "bfloat16"
        return is_wanted and machine.executor == "torch" and fp8_products.has_fp8_units(self._device)

    def fit_segment(self, model: ModelProto, machine: Machine) -> None:
        """Call it for each part into which that graph is then cut."""
        if self._multiplies_in_fp8(machine):
            fp8_products.round_early(model)
        narrow = {key for key, name in self._weight_of.items() if self.forms[name] != "float32"}
        widen_at_each_use(model, narrow, may_reorder=machine.executor == "onnxruntime")
