"""Nodes are moved within a graph, added to it and dropped from it."""

import pytest
from onnx import ModelProto, helper

from ortsweep.ir.edit import arrange


@pytest.mark.parametrize(("before", "after"), [("abcd", "dxbyb"), ("abc", ""), ("", "xx"), ("", "")])
def test_the_graph_gets_the_nodes_in_the_given_order(before, after):
    (model := ModelProto()).graph.node.extend(helper.make_node("Relu", ["in"], [name]) for name in before)
    nodes = {name: helper.make_node("Relu", ["in"], [name]) for name in "xy"}
    nodes |= {node.output[0]: node for node in model.graph.node}
    arrange(model, map(nodes.get, after))
    assert [node.output[0] for node in model.graph.node] == [*after]
    for number, node in enumerate(model.graph.node):  # one that was given twice is two nodes
        node.name = str(number)
    assert len({node.name for node in model.graph.node}) == len(after)
