"""The arithmetic of a model's dense layers, and the rate at which this machine multiplies large matrices."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SIZE = 2048  # of the square matrices that set the machine's rate
OPERATIONS = 2 * SIZE**3


def dense_operations(trial: Any, share_of_labels: float) -> int:
    """Counts the multiplications and additions of the dense layers in one update. Attention's are left out.

    The output layer runs only for the `share_of_labels` that are not ignored.
    """
    from ortsweep.compiler.targets.on_demand import Targets
    from ortsweep.ir.dims import BATCH_SIZE, LENGTH, sizes_at
    from ortsweep.ir.facts import declared_facts
    from ortsweep.store.programs import load_program

    program = load_program(trial.inputs.artifacts)
    model = Targets(trial.inputs.artifacts, program).training("native")
    sizes = {BATCH_SIZE: trial.settings.batch_size, LENGTH: program.lengths.full if program.lengths else 0}
    facts, total = declared_facts(model), 0

    def elements(*tensors: str) -> int:
        return math.prod(size for name in tensors for size in sizes_at(facts[name].shape, sizes))

    for node in model.graph.node:
        if node.op_type in ("Gemm", "MatrixProduct") and {*node.input[:2], *node.output} <= facts.keys():
            total += 2 * math.isqrt(elements(*node.input[:2], *node.output))  # each size occurs in two of the matrices
        elif node.op_type == "ChunkedCrossEntropy":
            products = 1 + sum(elements(name) > 0 for name in node.output[1:3])
            total += round(2 * products * share_of_labels * elements(node.input[1], node.output[0]))
    return total


def fastest_product(threads: int) -> Callable[[], float]:
    """Returns a function that gives the seconds of the fastest product, by ortsweep, ONNX Runtime or PyTorch."""
    from ortsweep.runtime.onnxruntime import sessions  # before torch, as in a training job

    # isort: split
    import torch
    from onnx import helper

    from ortsweep.ir.edit import OPSET, Nodes, declare
    from ortsweep.ir.program import NATIVE_DOMAIN

    torch.set_num_threads(threads)
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)

    def in_a_session(operator: str, *more: object, domain: str = "") -> Callable[[], object]:
        n = Nodes("product")
        result = n.several(operator, 1, "a", "b", *more, domain=domain)
        inputs, outputs = ([declare(name, a.dtype, a.shape) for name in names] for names in ("ab", result))
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(NATIVE_DOMAIN, 1)]
        model = helper.make_model(
            helper.make_graph(n.made, "product", inputs, outputs), ir_version=9, opset_imports=opsets
        )
        session = sessions.open_session(model, threads)
        return lambda: sessions.run(session, {"a": a, "b": b})

    out = torch.empty(SIZE, SIZE)
    products = [
        in_a_session("MatrixProduct", [0, 0], domain=NATIVE_DOMAIN),
        in_a_session("Gemm"),
        lambda: torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=out),
    ]

    def seconds_of(product: Callable[[], object]) -> float:
        start = time.perf_counter()
        product()
        return time.perf_counter() - start

    return lambda: min(seconds_of(product) for product in products for _ in range(3))
