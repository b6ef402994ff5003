"""Which node writes a tensor and which read it, for passes that match patterns of several nodes."""

from collections import defaultdict

from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import producers, reads


class Links:
    def __init__(self, model: ModelProto) -> None:
        self.made_by = producers(model)
        self.outputs = {each.name for each in model.graph.output}
        self.read_by: dict[str, list[NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in dict.fromkeys(reads(node)):
                self.read_by[name].append(node)

    def source(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that writes the tensor, if it is one of these."""
        node = self.made_by.get(tensor)
        return node if node is not None and node.op_type in operators else None

    def readers(self, tensor: str, *operators: str) -> list[NodeProto]:
        return [node for node in self.read_by[tensor] if node.op_type in operators]

    def only_reader(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that alone needs the tensor, if it is one of these."""
        nodes = self.read_by[tensor]
        return nodes[0] if len(nodes) == 1 and nodes[0].op_type in operators and tensor not in self.outputs else None
