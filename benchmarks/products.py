"""The arithmetic of a model's dense layers, and the rate at which this machine multiplies matrices.

As a command, it compares ortsweep's product with those of ONNX Runtime and PyTorch, on the shapes of real layers.
"""

import argparse
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Sizes(NamedTuple):
    rows: int
    depth: int
    columns: int
    transposes: tuple[int, int] = (0, 0)  # of the operands, as they lie in memory

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.depth * self.columns


LARGE = Sizes(2048, 2048, 2048)  # sets the machine's rate
OPERATIONS = LARGE.operations
# Tokens, inputs and outputs: DistilBERT's attention and MLP, SmolLM2's keys and MLP, and GPT-2's output layer.
LAYERS = [(768, 768, 768), (768, 768, 3072), (256, 576, 192), (256, 576, 1536), (256, 768, 50257)]


def dense_operations(trial: Any, share_of_tokens: float, labels_per_sample: float) -> int:
    """Counts the multiplications and additions that the dense layers do in one update. Attention's are left out.

    The layers run on the `share_of_tokens` that are no padding, if the guard has allowed that. A large output layer
    runs only for the labels that count.
    """
    from ortsweep.compiler.targets.on_demand import Targets
    from ortsweep.ir.dims import BATCH_SIZE, LENGTH, TOKENS, sizes_at
    from ortsweep.ir.facts import declared_facts
    from ortsweep.store.programs import load_program, runs_unpadded

    program, batch_size = load_program(trial.inputs.artifacts), trial.settings.batch_size
    model = Targets(trial.inputs.artifacts, program).training("native", 0, runs_unpadded(trial.inputs.verdict))
    length = program.lengths.full if program.lengths else 0
    sizes = {BATCH_SIZE: batch_size, LENGTH: length, TOKENS: round(batch_size * length * share_of_tokens)}
    facts, total = declared_facts(model), 0

    def elements(*tensors: str) -> int:
        return math.prod(size for name in tensors for size in sizes_at(facts[name].shape, sizes))

    for node in model.graph.node:
        if node.op_type in ("Gemm", "MatrixProduct") and {*node.input[:2], *node.output} <= facts.keys():
            total += 2 * math.isqrt(elements(*node.input[:2], *node.output))  # each size occurs in two of the matrices
        elif node.op_type == "ChunkedCrossEntropy":
            products = 1 + sum(elements(name) > 0 for name in node.output[1:3])
            total += round(2 * products * batch_size * labels_per_sample * elements(node.input[1]))
    return total


def products_of(sizes: Sizes, threads: int) -> dict[str, Callable[[], object]]:
    """Returns a function for each library's product."""
    from ortsweep.runtime.onnxruntime import sessions  # before torch, as in a training job

    # isort: split
    import torch
    from onnx import helper

    from ortsweep.ir.edit import OPSET, Nodes, declare
    from ortsweep.ir.program import NATIVE_DOMAIN

    torch.set_num_threads(threads)
    shapes, (flips_a, flips_b) = (sizes[:2], sizes[1:3]), sizes.transposes
    a, b = (torch.randn(shape[::-1] if flip else shape) for shape, flip in zip(shapes, sizes.transposes, strict=True))
    operands = {"a": a.numpy(), "b": b.numpy()}

    def in_a_session(operator: str, *more: object, **attributes: Any) -> Callable[[], object]:
        n = Nodes("product")
        (result,) = n.several(operator, 1, *operands, *more, **attributes)
        inputs = [declare(name, np.float32, each.shape) for name, each in operands.items()]
        graph = helper.make_graph(n.made, "product", inputs, [declare(result, np.float32, [None, None])])
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(NATIVE_DOMAIN, 1)]
        session = sessions.open_session(helper.make_model(graph, ir_version=9, opset_imports=opsets), threads)
        return lambda: sessions.run(session, operands)

    out = torch.empty(sizes.rows, sizes.columns)
    products = {
        "ortsweep": in_a_session("MatrixProduct", list(sizes.transposes), domain=NATIVE_DOMAIN),
        "ONNX Runtime": in_a_session("Gemm", transA=flips_a, transB=flips_b),
        "PyTorch": lambda: torch.mm(a.T if flips_a else a, b.T if flips_b else b, out=out),
    }
    if "ATEN_CPU_CAPABILITY" in os.environ:  # which holds the others to narrower vectors, and which it ignores
        del products["ONNX Runtime"]
    return products


def least_seconds(product: Callable[[], object], times: int = 3) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        product()
        return time.perf_counter() - start

    least = min(seconds() for _ in range(times))
    time.sleep(0.02)  # lets its threads stop spinning
    return least


def fastest_product(threads: int) -> Callable[[], float]:
    """Returns a function that gives the seconds of the fastest library's large product."""
    products = products_of(LARGE, threads).values()
    return lambda: min(map(least_seconds, products))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    threads = parser.parse_args().threads
    cases = [("large", LARGE)]
    for tokens, inputs, outputs in LAYERS:
        cases += [
            ("forward", Sizes(tokens, inputs, outputs, (0, 1))),
            ("input's gradient", Sizes(tokens, outputs, inputs)),
            ("weight's gradient", Sizes(outputs, tokens, inputs, (1, 0))),
        ]
    for label, sizes in cases:
        products = products_of(sizes, threads).items()
        rates = (f"{name} {sizes.operations / least_seconds(each, 9) / 1e9:4.0f}" for name, each in products)
        print(f"{label:17} {sizes.rows:5} x {sizes.depth:5} x {sizes.columns:5}  GFLOP/s:", *rates, sep="  ")


if __name__ == "__main__":
    main()
