"""Decides which calls of a translated graph make one region.

A region grows until something outside reads one of its results, and runs where its last call stood. So the order that
frees memory early stays. Views belong to no region: each that needs one repeats it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ortsweep.runtime.torch.operators.movement import slice_of
from ortsweep.runtime.torch.operators.registry import Cost
from ortsweep.runtime.torch.translate import COST, ON_HOST, write

_MANY_READERS = 5  # as a table of positions has, which all layers share
_SHRINKING = 8  # a result so many times smaller than its input costs no memory to speak of


@dataclass(eq=False)
class Group:
    """The calls of one region."""

    calls: list[fx.Node] = field(default_factory=list)
    place: int = 0  # the number of the node in whose place it runs
    is_open: bool = True


def bytes_of(value: Any) -> int:
    """Counts the memory of the tensors in a result. What is only broadcast has none."""
    tensors = (x for x in tree_leaves(value) if isinstance(x, Tensor))
    return sum(x.element_size() * x.numel() // _repeats(x) for x in tensors)


def _repeats(x: Tensor) -> int:
    count = 1
    for size, stride in zip(x.shape, x.stride(), strict=True):
        count *= max(size, 1) if stride == 0 else 1
    return count


class Cut:
    """The groups of a graph, for which `examples` has each node's result, and `others` that for other sizes."""

    def __init__(self, graph: fx.Graph, examples: Mapping[fx.Node, Any], others: Mapping[fx.Node, Any]) -> None:
        self._others = others
        self._examples, self.places = examples, {node: place for place, node in enumerate(graph.nodes)}
        self._bases: dict[fx.Node, fx.Node] = {}
        self.group_of: dict[fx.Node, Group] = {}
        for node in graph.nodes:
            if self._is_view(node):
                self._bases[node] = self.base_of(node.all_input_nodes[0])
        self._written = {node.all_input_nodes[0] for node in graph.nodes if node.target is write}
        self._computed: set[fx.Node] = set()  # from the result of a product, or of another heavy call
        self._reading: dict[fx.Node, fx.Node] = {}  # for such a result, a call of the last group that read it
        for node in graph.nodes:
            if node not in self._bases:
                self._follow(node)
        self.groups = sorted(set(self.group_of.values()), key=lambda group: group.place)
        for group in self.groups:
            self._repeat_cheap_calls(group)
        self._drop_unread_calls()

    def base_of(self, node: fx.Node) -> fx.Node:
        """Returns the node whose memory a view shows, and any other node as it is."""
        return self._bases.get(node, node)

    def sources(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        """Yields what the nodes read, through their views."""
        for each in (each for node in nodes for each in node.all_input_nodes):
            yield from self.sources([each]) if each in self._bases else [each]

    def readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yields what reads the node, through its views."""
        for user in node.users:
            yield from self.readers(user) if self._bases.get(user) is self.base_of(node) else [user]

    def inputs(self, group: Group) -> list[fx.Node]:
        own = set(group.calls)
        return [node for node in dict.fromkeys(self.sources(group.calls)) if node not in own]

    def outputs(self, group: Group) -> list[fx.Node]:
        return [node for node in group.calls if self.group_of[node] is group and self._is_stored(node)]

    def _is_stored(self, node: fx.Node) -> bool:
        return node in self._crossing or self._is_read_outside(node)

    def _is_read_outside(self, node: fx.Node) -> bool:
        return any(reader not in self.group_of for reader in self.readers(node))

    def _is_view(self, node: fx.Node) -> bool:
        if node.target is getitem:
            return node.args[0] in self._bases
        first = self._examples[node.all_input_nodes[0]] if self._is_light(node) and node.all_input_nodes else None
        results = tree_leaves(self._examples[node])
        if not isinstance(first, Tensor) or node.target is write:
            return False
        return all(isinstance(x, Tensor) and x.untyped_storage() is first.untyped_storage() for x in results)

    def _is_light(self, node: fx.Node) -> bool:
        if node.target is write:  # unless its value was computed in place
            return len({id(self._examples[each]) for each in node.all_input_nodes}) > 1
        # A table that is cut to a text's length would hold that region to lengths within the table.
        ends = (each for each in node.all_input_nodes[1:] if node.target is slice_of)
        if any(self._examples[each] != self._others[each] for each in ends):
            return False
        return bool(node.meta.get(COST, Cost.HEAVY) != Cost.HEAVY)

    def _follow(self, node: fx.Node) -> None:
        sources = list(dict.fromkeys(self.sources([node])))
        makers = [self.group_of[each] for each in sources if each in self.group_of]
        is_light = self._is_light(node) or (node.target is getitem and bool(makers))
        is_heavy = node.meta.get(COST) == Cost.HEAVY
        if is_heavy or (not node.meta.get(ON_HOST) and not self._computed.isdisjoint(sources)):
            self._computed.add(node)
        if not is_light:
            for group in makers:
                group.is_open = False
            return
        heavy = [each for each in sources if each in self._computed and each not in self.group_of]
        neighbours = [self.group_of[self._reading[each]] for each in heavy if each in self._reading]
        if not self._joins_late(node, sources, makers or neighbours):
            for each in (each for each in sources if each in self.group_of and each not in self._computed):
                self.group_of[each].is_open &= len(list(self.readers(each))) < _MANY_READERS
            self._start_or_join(node, [group for group in dict.fromkeys([*makers, *neighbours]) if group.is_open])
            self._reading |= dict.fromkeys(heavy, node)

    def _start_or_join(self, node: fx.Node, groups: list[Group]) -> None:
        group = groups[0] if groups else Group()
        added = [*(call for other in groups[1:] for call in other.calls), node]
        group.calls, group.place = sorted([*group.calls, *added], key=self.places.__getitem__), self.places[node]
        self.group_of |= dict.fromkeys(added, group)

    def _joins_late(self, node: fx.Node, sources: list[fx.Node], makers: list[Group]) -> bool:
        """A bias's gradient, for one, is taken where its operand is made or read, although that region is closed."""
        if len(set(makers)) != 1 or (group := makers[0]).is_open:
            return False
        others = (each for each in sources if each not in self.group_of)
        if any(each.op != "placeholder" and self.places[each] > group.place for each in others):
            return False
        largest = max(bytes_of(self._examples[each]) for each in sources if each.op != "placeholder")
        is_written = node.target is write or all(reader.target is write for reader in self.readers(node))
        if not (is_written or node.target is getitem or bytes_of(self._examples[node]) * _SHRINKING <= largest):
            return False
        group.calls.append(node)
        self.group_of[node] = group
        return True

    def _repeat_cheap_calls(self, group: Group) -> None:
        """Such as a dropout's mask, or the activation whose input the backward pass reads anyway."""
        for node in self.inputs(group):
            present, maker = {*self.inputs(group), *group.calls}, self.group_of.get(node)
            calls, needed, waiting = set[fx.Node](), set[fx.Node](), [node]
            while waiting:
                if (each := waiting.pop()) in calls or (each in present and each is not node):
                    continue
                is_cheap = each.meta.get(COST) == Cost.CHEAP and self.group_of[each] is maker
                if is_cheap and not self._is_read_outside(each):
                    calls.add(each)
                    waiting += self.sources([each])
                else:
                    needed.add(each)
            is_safe = self._written.isdisjoint(self.sources(calls))
            if is_safe and bytes_of([self._examples[each] for each in needed]) < bytes_of(self._examples[node]):
                group.calls = sorted([*group.calls, *calls], key=self.places.__getitem__)

    def _drop_unread_calls(self) -> None:
        self._crossing: set[fx.Node] = set()
        for group in reversed(self.groups):
            needed = {*self.outputs(group), *(node for node in group.calls if node.target is write)}
            for node in reversed(group.calls):
                if node in needed:
                    needed.update(self.sources([node]))
            group.calls = [node for node in group.calls if node in needed]
            self._crossing.update(self.inputs(group))
