"""Makes fewer and larger products of a gradient graph's linear layers.

Siblings become one product in each direction, and so do their adapters. An adapter's term is not added in a pass of its
own: the layer's product starts from it.
"""

from collections.abc import Collection, Sequence

from onnx import ModelProto, NodeProto, helper

from ortsweep.compiler.fusions.fusion import fused
from ortsweep.compiler.siblings import Layer, before_reshaping, find_layers, sibling_groups
from ortsweep.ir.adapters import adapter_of
from ortsweep.ir.dims import Shape, Size, fixed_sizes, product
from ortsweep.ir.edit import Nodes, attribute, declare, replace_all
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.program import ADAPTER_SCALE


def merge_products(model: ModelProto, facts: Facts, weights: Collection[str]) -> None:
    """Changes the graph, and adds to its facts."""
    links = Links(model)
    layers, merger = find_layers(model, links, weights), _Merger(model, links, facts)
    for group in sibling_groups(links, layers, weights):
        pairs = [[layers[name] for name in adapter_of(each.weight) if name in layers] for each in group]
        downs, ups = zip(*pairs, strict=True) if all(len(pair) == 2 for pair in pairs) else ((), ())
        products = [node for each in (*group, *downs, *ups) for node in each[1:] if node]
        is_known = all(name in facts for node in products for name in (*node.input[:2], node.output[0]))
        if is_known and (downs or group[1:]):
            merger.merge(group, downs, ups)
    _leave_out(model, merger.absorbed)
    replace_writers(model, merger.rewritten, merger.n.made)


def _leave_out(model: ModelProto, terms: set[str]) -> None:
    """Takes these tensors out of the sums that they go into."""
    kept = []
    for node in model.graph.node:
        if node.op_type in ("Add", "Reshape") and not terms.isdisjoint(node.input):
            if node.op_type == "Reshape" or terms.issuperset(node.input):
                terms.add(node.output[0])
                continue
            node = helper.make_node("Identity", [name for name in node.input if name not in terms], node.output)
        kept.append(node)
    replace_all(model.graph.node, kept)


class _Merger:
    def __init__(self, model: ModelProto, links: Links, facts: Facts) -> None:
        self._model, self._links, self._facts, self.n = model, links, facts, Nodes("ortsweep/merged")
        self._wholes: dict[tuple[object, ...], str] = {}
        self.rewritten: list[str] = []
        self.absorbed: set[str] = set()  # terms of a sum that another term now includes

    def merge(self, layers: Sequence[Layer], downs: Sequence[Layer], ups: Sequence[Layer]) -> None:
        """`downs` and `ups` are the layers of the adapters' A and B, if there are any."""
        forward, shares_input = _all(layers, "forward"), self._share_their_input(downs)
        weight, bias = (self._joined(names, 0) for names in _columns(layers, "weight", "bias"))
        down = self._joined([each.weight for each in downs], 0) if shares_input else ""
        up = self._diagonal([each.weight for each in ups])
        if down:
            self._thin_product(_all(downs, "forward"), downs[0].forward.input[0], down, transB=1)

        terms = _all(ups, "forward")
        is_summed = terms and all(self._are_summed(*pair) for pair in zip(forward, terms, strict=True))
        operands = [forward[0].input[0], weight, *[bias] * bool(bias)]
        self._split(self._product(forward, operands, terms if is_summed else [], up, 1), _results(forward))

        if backward := _all(ups, "of_input"):
            self._thin_product(backward, self._side_by_side(backward), up, transB=0)
        if (backward := _all(layers, "of_input")) and self._are_summed(*backward):
            terms = _all(downs, "of_input") if down else []
            terms = terms if terms and self._are_summed(backward[0], *terms) else []
            total = self._product(backward[:1], [self._side_by_side(backward), weight], terms, down, 0)
            self._write(total, backward[0].output[0])
            self.absorbed.update(_results(backward[1:]))

        if layers[1:]:
            self._gradients(layers, False)
            self._gradients(downs if down else (), False)
            self._gradients(ups, True)

    def _share_their_input(self, layers: Sequence[Layer]) -> bool:
        """Adapters with dropout do not."""
        return len({before_reshaping(self._links, each.forward.input[0]) for each in layers}) == 1

    def _product(
        self, nodes: Sequence[NodeProto], operands: list[str], terms: Sequence[NodeProto], other: str, transposed: int
    ) -> str:
        """Stands for `nodes`, and for the `terms`, whose weights are `other`."""
        own = attribute(nodes[0], "transB", 0)
        if terms:
            operands[2:2] = self._side_by_side(terms), other
            (result,) = fused(self.n, "TwoProducts", 1, *operands, transB=own, transD=transposed)
            self.absorbed.update(_results(terms))
        else:
            result = self.n.Gemm(*operands, transB=own)
        return self._declared(result, _results(nodes), 1)

    def _thin_product(self, nodes: Sequence[NodeProto], x: str, weight: str, transB: int) -> None:
        """An adapter's product into its rank. It takes the scale along, if that comes next."""
        following = (self._links.only_consumer(name, "Mul") for name in _results(nodes))
        scalings = [node for node in following if node and ADAPTER_SCALE in node.input]
        is_scaled = len(scalings) == len(nodes)
        whole = self.n.Gemm(x, weight, *["", ADAPTER_SCALE] * is_scaled, transB=transB)
        self._split(self._declared(whole, _results(nodes), 1), _results(scalings if is_scaled else nodes), True)

    def _gradients(self, layers: Sequence[Layer], is_diagonal: bool) -> None:
        if not (nodes := _all(layers, "of_weight")) or any(len(node.input) != 2 for node in nodes):
            return
        x = self._side_by_side(nodes, 1) if is_diagonal else nodes[0].input[1]
        whole = self._declared(self.n.Gemm(self._side_by_side(nodes), x, transA=1), _results(nodes), 0)
        rows = [self._facts[each.weight].shape[0] for each in layers]
        shares = [1] * len(rows) if len(set(rows)) == 1 else fixed_sizes(rows)
        fused(self.n, "Parts", len(nodes), whole, shares=shares, diagonal=int(is_diagonal))
        self.n.made[-1].output[:] = _results(nodes)
        self.rewritten += _results(nodes)

    def _are_summed(self, *nodes: NodeProto) -> bool:
        """Whether their results, element by element, only go into one sum."""
        sums = set()
        for name in _results(nodes):
            while node := self._links.only_consumer(name, "Add", "Reshape"):
                shapes = {self._facts[x].shape if x in self._facts else x for x in node.input}
                if node.op_type == "Add" and (len(shapes) > 1 or node.input[0] == node.input[1]):
                    break
                name = node.output[0]
            sums.add(name)
        return len(sums) == 1

    def _side_by_side(self, nodes: Sequence[NodeProto], slot: int = 0) -> str:
        return self._joined([node.input[slot] for node in nodes], 1)

    def _key(self, parts: Sequence[str], axis: int) -> tuple[object, ...]:
        return axis, *(before_reshaping(self._links, name) for name in parts)

    def _joined(self, parts: Sequence[str], axis: int) -> str:
        if len(set(parts)) == 1 and (len(parts) == 1 or not parts[0]):
            return parts[0]
        if (key := self._key(parts, axis)) not in self._wholes:
            self._wholes[key] = self._declared(fused(self.n, "Joined", 1, *parts, axis=axis)[0], parts, axis)
        return self._wholes[key]

    def _diagonal(self, blocks: Sequence[str]) -> str:
        if len(blocks) < 2:
            return "".join(blocks)
        return self._declared(fused(self.n, "Diagonal", 1, *blocks)[0], blocks, 0, 1)

    def _split(self, whole: str, parts: Sequence[str], are_equal: bool = False) -> None:
        if len(parts) == 1:
            self._write(whole, parts[0])
            return
        if are_equal:
            self.n.several("Split", len(parts), whole, axis=1, num_outputs=len(parts))
        else:
            self.n.several("Split", len(parts), whole, [self._facts[name].shape[1] for name in parts], axis=1)
        self.n.made[-1].output[:] = parts
        self._wholes[self._key(parts, 1)] = whole
        self.rewritten += parts

    def _write(self, tensor: str, name: str) -> None:
        self.rewritten.append(self.n.Identity(tensor, output=name))

    def _declared(self, name: str, parts: Sequence[str], *axes: int) -> str:
        """The tensor is as large as the parts together, along these axes."""
        shapes: list[Shape] = [self._facts[each].shape for each in parts]
        shape = tuple(_total(x) if axis in axes else x[0] for axis, x in enumerate(zip(*shapes, strict=True)))
        self._facts[name] = fact = Fact(self._facts[parts[0]].dtype, shape)
        self._model.graph.value_info.append(declare(name, fact.dtype, shape))
        return name


def _total(sizes: Shape) -> Size:
    """Equal ones may be LoRA's rank, which is a symbol."""
    return product([sizes[0], len(sizes)]) if len(set(sizes)) == 1 else sum(fixed_sizes(sizes))


def _all(layers: Sequence[Layer], field: str) -> list[NodeProto]:
    """That product of each layer, or none unless all have it."""
    nodes = [getattr(each, field) for each in layers]
    return nodes if all(nodes) else []


def _columns(layers: Sequence[Layer], *fields: str) -> list[list[str]]:
    return [[getattr(each, field) for each in layers] for field in fields]


def _results(nodes: Sequence[NodeProto]) -> list[str]:
    return [node.output[0] for node in nodes]
