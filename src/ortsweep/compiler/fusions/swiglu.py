"""`silu(gate) * x`, whose backward pass then needs only `gate` and `x`."""

from ortsweep.compiler.fusions.fusion import Fusion, are_alike, at_each, kernel, products_of
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.links import Links
from ortsweep.ir.rewrite import Op


def _swiglu(op: Op, links: Links, n: Nodes) -> list[str]:
    # The forward product comes first, and any other is the gradient of its x.
    gate, products = op.x, dict(products_of(links, op.node.output[0]))
    x = next(iter(products), "")
    if op.get("alpha", 1.702) != 1 or x == op.node.output[0] or not are_alike(op.facts, gate, x):
        return []
    of_gate = {}
    for incoming, product in products_of(links, x):
        node = links.only_consumer(product, "QuickGeluGrad")
        if node and list(node.input) == [product, gate] and attribute(node, "alpha", 1.702) == 1:
            of_gate[incoming] = node.output[0]
    renamed = {kernel(n, "Swiglu", 1, gate, x)[0]: products.pop(x)}
    for incoming in dict.fromkeys([*of_gate, *products]):
        if are_alike(op.facts, incoming, x):
            made = kernel(n, "SwigluGrad", 2, incoming, gate, x)
            renamed |= {
                new: old[incoming] for new, old in zip(made, (of_gate, products), strict=True) if incoming in old
            }
    for node in n.made[-len(renamed) :]:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return list(renamed.values())


# Before any pass that sorts the nodes: only their order tells the forward product from the backward one.
FUSION = Fusion(5, native=at_each(["QuickGelu"], _swiglu), tokenwise=("Swiglu", "SwigluGrad"))
