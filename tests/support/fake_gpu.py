"""A GPU of fake tensors, which have a device and a shape but no values, and a count of what it is asked to do.

Mixing a fake tensor with a CPU tensor raises, and so does reading one back.
"""

import contextlib
import copy
import itertools
from collections import Counter
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ortsweep.runtime.onnxruntime.sessions import Gpu
from ortsweep.runtime.torch.regions import inductor, region
from ortsweep.runtime.torch.regions.cutting import bytes_of
from support.fake_inductor import METHODS, triton_code

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm")
THIN = 128  # a product with a side as short as this takes as long as it takes to move its operands
_NO_KERNEL = ("empty", "lift_fresh", "_unsafe_view", "detach")


@dataclass
class Work:
    """Each count is by the operator's name. A fused region is "region", and moves its inputs and its outputs."""

    kernels: Counter = field(default_factory=Counter)
    from_host: Counter = field(default_factory=Counter)  # a CUDA graph is "graph"
    bytes: Counter = field(default_factory=Counter)  # of a product, only if it is thin
    operations: Counter = field(default_factory=Counter)  # of the products, by their operands' type
    with_host_tensors: Counter = field(default_factory=Counter)
    types: Counter = field(default_factory=Counter)  # by the name and the first operand's type

    def types_of(self, name):
        return {dtype for each, dtype in self.types if each == name}

    def launch(self, name, moved, kernels=1):
        self.kernels[name] += kernels
        self.from_host[name] += 1
        self.bytes[name] += moved

    def replay(self, recorded):
        for each in fields(self):
            getattr(self, each.name).update(["graph"] if each.name == "from_host" else getattr(recorded, each.name))


class _Counting(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name, work = function(*args, **(kwargs or {})), function.overloadpacket.__name__, self.gpu.work
        if function.namespace == "prim" or function.is_view or any(word in name for word in _NO_KERNEL):
            return result
        operands = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        work.types.update((name, each.dtype) for each in operands[:1])
        work.with_host_tensors[name] += any(not each.is_cuda for each in operands)
        if name in PRODUCTS:
            a, b = operands[name in ("addmm", "baddbmm") :][:2]
            work.operations[a.dtype] += 2 * a.numel() * b.shape[-1]
            work.launch(name, bytes_of([a, b, result]) * (min(*a.shape[-2:], b.shape[-1]) <= THIN))
        else:
            read = {"index_select": [result], "gather": [result], "copy_": operands[1:], "zero_": [], "fill_": []}
            work.launch(name, bytes_of([read.get(name, [] if name.startswith("new_") else operands), result]))
        return result


class FakeGpu:
    """Within `present`, trials run on it. `work` is what it has done since `start_counting`."""

    def __init__(self):
        self.start_counting()
        self.regions, self.code = {}, []

    def start_counting(self):
        self.work, self.reads, self.pinned, self.recorded = Work(), 0, 0, 0

    @contextlib.contextmanager
    def _apart(self):
        outer, self.work = self.work, Work()
        try:
            yield self.work
        finally:
            self.work = outer

    def _capture(self, work, *_):
        with self._apart() as recorded:
            made = work()
        assert not +recorded.with_host_tensors, "a CUDA graph cannot hold an upload"
        self.recorded += 1
        return SimpleNamespace(replay=lambda: self.work.replay(recorded), pool=lambda: None), made

    def _lowered(self, graph, *arguments):
        code = triton_code(copy.deepcopy(graph), *arguments)
        self.code.append(code)
        written = [node.args[0].name for node in graph.graph.nodes if node.target is torch.ops.aten.copy_.default]
        inputs = graph.graph.find_nodes(op="placeholder")

        def run(*values):
            with self._apart():
                results = graph(*values)
            # What is only overwritten is not read.
            changed = [
                x for x, node in zip(values, inputs, strict=True) if node.name in written and len(node.users) > 1
            ]
            self.work.launch("region", bytes_of([values, changed, results]), code.count(".run("))
            return results

        return run

    def _optimizer_kernels(self, device):
        """Each is one call, and moves the columns of its table that it reads, and those that it writes."""
        state = ["weights", "first_moments", "second_moments"]
        moved = {
            "gradient_squares": ["gradients"],
            "begin_step": [],
            "sgd_update": ["gradients", *state * 2, "half_weights"],
            "adam_update": ["gradients", *state * 2, "half_weights"],
            "lamb_direction": ["gradients", *state, *state[1:], "directions"],
            "lamb_update": ["directions", "weights", "weights", "half_weights"],
        }

        def kernel(name):
            return lambda table, *_: self.work.launch(name, bytes_of([table.columns.get(x) for x in moved[name]]))

        return SimpleNamespace(backend="native", **{name: kernel(name) for name in moved})

    def _read(self, tensor):
        self.reads += 1
        self.work.launch("read", 0)
        return [1.0] * tensor.numel()

    def _pin(self, tensor):
        self.pinned += 1
        return tensor

    @contextlib.contextmanager
    def present(self):
        """Stands in for what needs a driver: streams, pinned memory, CUDA graphs and compiled kernels."""
        compile_region = inductor.compile_region

        def compile_apart(*arguments):
            with _disable_current_modes():
                return compile_region(*arguments)

        handles = itertools.count(1)
        stream = {
            "__init__": lambda self, device: setattr(self, "cuda_stream", next(handles)),
            "wait_event": mock.Mock(),
            "record_event": mock.Mock(),
        }
        of_cuda = {
            "Stream": type("Stream", (), stream | {"device": torch.device("cuda", 0)}),
            "current_stream": mock.Mock(),
            "stream": lambda stream: contextlib.nullcontext(),
            "get_device_capability": lambda device=None: (9, 0),
            "manual_seed": lambda seed: None,
        }
        methods = {
            "tolist": lambda tensor: self._read(tensor),
            "pin_memory": lambda tensor: self._pin(tensor),
            "record_stream": lambda *_: None,
            "data_ptr": lambda _: 0,
            **METHODS,
        }
        others = {
            "torch.random.fork_rng": lambda devices: contextlib.nullcontext(),
            "ortsweep.runtime.device.choose_gpu": lambda *_: Gpu(0, 1, None),
            "ortsweep.optim.flat.kernels_for": self._optimizer_kernels,
            "ortsweep.runtime.torch.executor.triton_works": lambda: True,
            "ortsweep.runtime.torch.cuda_graphs.capture": self._capture,
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **of_cuda))
            stack.enter_context(mock.patch.multiple(FakeTensor, create=True, **methods))
            stack.enter_context(mock.patch.multiple(inductor, lowered=self._lowered, compile_region=compile_apart))
            stack.enter_context(mock.patch.object(region, "REGIONS", self.regions))
            for name, stand_in in others.items():
                stack.enter_context(mock.patch(name, stand_in))
            with FakeTensorMode(allow_non_fake_inputs=True), _Counting(self):
                yield self
