"""Times one LAMB step on BERT-base's shapes beside timm's Lamb, torch's fused AdamW and a plain copy.

Every optimizer clips to a global norm of 1 and decays its matrices. The contenders take turns, each on fresh gradients,
and a ratio is the median over rounds of the ratio within a round.
"""

import argparse
import importlib.machinery
import importlib.util
import inspect
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import torch

from ortsweep.optim import Lamb, native
from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.rules import make_rule

LEARNING_RATE, DECAY, MAX_NORM = 1e-3, 0.01, 1.0
# The norm reads g. Stage one reads w, g, m and v, and writes m, v and d. Stage two reads w and d, and writes w.
LAMB_PASSES = 1 + 7 + 3


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    passes: int | None = None
    """How many times a step reads or writes the model's size, where that is known."""
    prepare: Callable[[], object] = lambda: None
    seconds: list[float] = field(default_factory=list)


def bert_shapes(layers: int) -> list[tuple[int, ...]]:
    width, hidden = 768, 3072
    norm, square = [(width,), (width,)], [(width, width), (width,)]
    layer = [*square * 4, *norm, (hidden, width), (hidden,), (width, hidden), (width,), *norm]
    return [(30522, width), (512, width), (2, width), *norm, *layer * layers, *square]


class Model:
    """All contenders update the same weights from the same gradients, so none gets luckier memory."""

    def __init__(self, shapes: list[tuple[int, ...]], device: torch.device) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        self.ranges = [Range(end - sizes[index], sizes[index], index) for index, end in enumerate(accumulate(sizes))]
        self.decays = [DECAY if len(shape) > 1 else 0.0 for shape in shapes]
        self.weights = torch.randn(sum(sizes), device=device) * 0.02
        self.fresh_gradients = torch.randn_like(self.weights) * 0.01
        self.gradients = self.fresh_gradients.clone()
        self.params = []
        for shape, weights, gradient in zip(
            shapes, self.weights.split(sizes), self.gradients.split(sizes), strict=True
        ):
            self.params.append(torch.nn.Parameter(weights.view(shape)))
            self.params[-1].grad = gradient.view(shape)

    def groups(self, params: list[torch.Tensor] | None = None) -> list[dict]:
        pairs = list(zip(params or self.params, self.decays, strict=True))
        return [{"params": [p for p, own in pairs if own == decay], "weight_decay": decay} for decay in (DECAY, 0.0)]


def import_timm_lamb() -> type | None:
    """Imports timm's own module, without the package initializers that would need torchvision."""
    found = importlib.util.find_spec("timm")
    if found is None:
        return None
    for name, folder in (("timm", Path(found.origin).parent), ("timm.optim", Path(found.origin).parent / "optim")):
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module("timm.optim.lamb").Lamb


def make_contenders(model: Model) -> list[Contender]:
    flat = FlatOptimizer(
        make_rule("lamb", max_norm=MAX_NORM), model.weights, model.gradients, model.ranges, model.decays
    )
    adamw, scaling_adamw = (torch.optim.AdamW(model.groups(), LEARNING_RATE, fused=True) for _ in range(2))

    def clipped_adamw() -> None:
        torch.nn.utils.clip_grad_norm_(model.params, MAX_NORM, foreach=True)
        adamw.step()

    def adamw_clipped_in_its_kernel() -> None:
        """Saves a pass over the gradients, through the divisor that GradScaler uses."""
        norm = torch.nn.utils.get_total_norm([param.grad for param in model.params], foreach=True)
        scaling_adamw.grad_scale = (norm / MAX_NORM).clamp(min=1)
        scaling_adamw.step()

    twins = [torch.nn.Parameter(param.detach()) for param in model.params]

    def move_gradients() -> None:
        """As a backward pass does after zero_grad()."""
        for twin, param in zip(twins, model.params, strict=True):
            twin.grad = param.grad.clone()

    lamb, of_twins = (Lamb(model.groups(each), LEARNING_RATE, max_norm=MAX_NORM) for each in (model.params, twins))
    contenders = [
        Contender("ortsweep LAMB, flat buffers", lambda: flat.step(LEARNING_RATE), LAMB_PASSES),
        Contender("ortsweep.optim.Lamb", lamb.step, LAMB_PASSES),
        Contender("Lamb, gradients that move", of_twins.step, LAMB_PASSES, move_gradients),
        Contender("torch fused AdamW", clipped_adamw, 1 + 2 + 7),
        Contender("fused AdamW, grad_scale", adamw_clipped_in_its_kernel, 1 + 8),
        Contender("copy", lambda: model.gradients.copy_(model.fresh_gradients), 2),
    ]
    if (timm_lamb := import_timm_lamb()) is None:
        print("timm is not installed, so its Lamb is left out.")
        return contenders
    variants = {"timm Lamb": {}}
    if "foreach" in inspect.signature(timm_lamb).parameters:  # older releases have only the loop
        variants["timm Lamb, foreach=False"] = {"foreach": False}
    for name, options in variants.items():
        timm = timm_lamb(model.groups(), LEARNING_RATE, max_grad_norm=MAX_NORM, always_adapt=True, **options)
        contenders.append(Contender(name, timm.step))
    return contenders


def time_step(contender: Contender, model: Model) -> float:
    wait = torch.cuda.synchronize if model.weights.is_cuda else torch.cpu.synchronize
    model.gradients.copy_(model.fresh_gradients)
    contender.prepare()
    wait()
    start = time.perf_counter()
    contender.step()
    wait()
    return time.perf_counter() - start


def temporary_bytes(contender: Contender, model: Model) -> float:
    """How far memory use rises during one step: by torch's count on a GPU, by the kernel's on Linux."""
    model.gradients.copy_(model.fresh_gradients)
    contender.prepare()
    if model.weights.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender.step()
        return torch.cuda.max_memory_allocated() - before
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak to its present size
    except OSError:
        return math.nan
    before = peak_resident_bytes()
    contender.step()
    return peak_resident_bytes() - before


def peak_resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} with {capability}, {torch.get_num_threads()} threads"


def report(contenders: list[Contender], model: Model) -> None:
    print(f"{'':28} {'ms':>8} {'time / ours (range)':>22} {'GB/s':>8} {'temporary MB':>13}")
    for contender in contenders:
        seconds = statistics.median(contender.seconds)
        ratios = [own / ours for own, ours in zip(contender.seconds, contenders[0].seconds, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        bandwidth = f"{contender.passes * model.weights.nbytes / seconds / 1e9:.1f}" if contender.passes else ""
        temporary = temporary_bytes(contender, model) / 1e6
        print(f"{contender.name:28} {seconds * 1e3:8.2f} {spread:>22} {bandwidth:>8} {temporary:13.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--layers", type=int, default=12, help="BERT-base has 12")
    parser.add_argument("--tiny", action="store_true", help="tensors of a few weights, which leave the host's time")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.layers < 0:
        parser.error("--rounds must be at least 1, and --layers at least 0.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device.")
    device = torch.device(arguments.device)
    if native.prepare(device) != "native":
        sys.exit("The native kernels did not build, so there is nothing to measure.")

    torch.manual_seed(0)
    shapes = bert_shapes(arguments.layers)
    model = Model([(2,) * len(shape) for shape in shapes] if arguments.tiny else shapes, device)
    print(
        f"{len(model.weights):,} weights in {len(model.params)} tensors; torch {torch.__version__}; {describe(device)}"
    )
    contenders = make_contenders(model)
    for contender in contenders:
        time_step(contender, model)  # allocates the moments
    for _ in range(arguments.rounds):
        for contender in contenders:
            contender.seconds.append(time_step(contender, model))
    report(contenders, model)


if __name__ == "__main__":
    main()
