"""Pipeline parallelism: marks what crosses between stages, and after differentiation takes each stage out."""

import logging
from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto

from ortsweep.compiler.partition.cuts import Activations
from ortsweep.compiler.partition.markers import PREFIX, Meaning
from ortsweep.errors import UserError
from ortsweep.ir import program
from ortsweep.ir.dims import LENGTH, size_of, symbols_in
from ortsweep.ir.edit import Nodes, copy_of, declare, label, producers, reads, remove_unused, replace_all
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import rename_tensors
from ortsweep.ir.program import LOSS_SUM, gradient_of

logger = logging.getLogger(__name__)


class StageCutter:
    """Rewrites the forward graph so that each stage reads only its own tensors, and its own copy of each weight.

    The gradient of a stage's nodes then reads only that stage's tensors too, so the stages fall apart at the markers.
    """

    def __init__(
        self, model: ModelProto, facts: Facts, weights: Collection[str], activations: Activations, stages: Sequence[int]
    ) -> None:
        self._facts, self._activations, self._stages, self._weights = facts, activations, stages, weights
        self._made_by, self._nodes = producers(model), Nodes("ortsweep/stages")
        self._local: dict[tuple[str, int], str] = {}
        count = max(stages) + 1
        self.copies: list[dict[str, str]] = [{} for _ in range(count)]
        """For each stage, the weight behind each of its inputs."""
        self._sent: list[list[str]] = [[] for _ in range(count)]
        self._inputs: list[list[ValueInfoProto]] = [[] for _ in range(count)]
        self._outputs: list[list[ValueInfoProto]] = [[] for _ in range(count)]
        self.meanings: dict[str, Meaning] = {}

        graph = model.graph
        for node in graph.node:
            direct = [] if activations.weighted.isdisjoint(node.output) else node.input
            if activations.weighted.intersection(reads(node)).difference(direct):
                raise UserError(
                    f"{label(node)} has a subgraph, or takes a shape that varies irregularly with the batch, so the "
                    "model cannot be cut into stages. Use `data_parallel_size`."
                )
            if (index := activations.index_of.get(node.output[0])) is not None:
                self._add(node, stages[index], node.output)
            elif activations.weighted.isdisjoint(node.output):
                self._nodes.made.append(node)
        self._stage_of_output = {each.name: stages[activations.index_of[each.name]] for each in graph.output}
        self._stage_of_output[LOSS_SUM] = count - 1
        copies = [
            declare(copy, facts[name].dtype, facts[name].shape) for own in self.copies for copy, name in own.items()
        ]
        replace_all(graph.input, [*(each for each in graph.input if each.name not in weights), *copies])
        replace_all(graph.node, self._nodes.made)
        for stage, (own, sent) in enumerate(zip(self.copies, self._sent, strict=True)):
            logger.info(
                "Stage %d has %s, and sends on: %s", stage, ", ".join(own.values()), ", ".join(sent) or "nothing"
            )

    def _add(self, node: NodeProto, stage: int, outputs: Sequence[str]) -> None:
        own = NodeProto()
        own.CopyFrom(node)
        own.name, own.output[:] = node.name and f"{node.name}/stage{stage}", outputs
        own.input[:] = [self._in_stage(name, stage) for name in node.input]
        self._nodes.made.append(own)

    def _in_stage(self, tensor: str, stage: int) -> str:
        index = self._activations.index_of.get(tensor)
        if tensor not in self._activations.weighted or (index is not None and self._stages[index] == stage):
            return tensor
        if (tensor, stage) not in self._local:
            if index is not None:
                self._local[tensor, stage] = self._received(tensor, stage)
            elif tensor in self._weights:
                self._local[tensor, stage] = copy = f"{tensor}/stage{stage}"
                self.copies[stage][copy] = tensor
            else:
                node = self._made_by[tensor]
                self._local |= {(name, stage): name and f"{name}/stage{stage}" for name in node.output}
                self._add(node, stage, [self._local[name, stage] for name in node.output])
        return self._local[tensor, stage]

    def _received(self, tensor: str, stage: int) -> str:
        """A tensor that skips stages is handed on by each."""
        if not self._activations.can_be_sent(tensor):
            raise UserError(
                f"`pipeline_partition_cut_list` makes '{tensor}' cross between stages, but only float32 tensors of a "
                "regular shape can. Cut before or after it."
            )
        source = self._in_stage(tensor, stage - 1)
        number, fact = f"{stage}.{len(self._sent[stage - 1])}", self._facts[tensor]
        self._sent[stage - 1].append(tensor)

        def message(n: Nodes, x: str, is_gradient: bool) -> str:
            sender, receiver = (stage, stage - 1) if is_gradient else (stage - 1, stage)
            sent, received = (
                (program.TO_PREVIOUS, program.FROM_NEXT) if is_gradient else (program.TO_NEXT, program.FROM_PREVIOUS)
            )
            self._outputs[sender].append(declare(n.Identity(x, output=sent + number), fact.dtype, fact.shape))
            self._inputs[receiver].append(declare(received + number, fact.dtype, fact.shape))
            return n.Identity(received + number)

        self.meanings[PREFIX + number] = message
        return self._nodes.Div(source, PREFIX + number)

    def stage(self, gradients: ModelProto, number: int, trainable: Collection[str]) -> ModelProto:
        """Returns one stage of the gradient graph, with its weights' own names. Resolve the markers first."""
        model, copies = copy_of(gradients), self.copies[number]
        graph = model.graph
        names = copies | {gradient_of(copy): gradient_of(name) for copy, name in copies.items()}
        outputs = (
            each for each in graph.output if each.name in names or self._stage_of_output.get(each.name) == number
        )
        replace_all(graph.output, [*outputs, *self._outputs[number]])
        remove_unused(model)
        read = {name for node in graph.node for name in reads(node)}
        # Later passes may need the sizes of the batch.
        read |= {
            each.name for each in graph.input if LENGTH in symbols_in(map(size_of, each.type.tensor_type.shape.dim))
        }
        replace_all(graph.input, [*(each for each in graph.input if each.name in read), *self._inputs[number]])
        rename_tensors(graph, names)
        # A copy must follow the others even if no gradient reaches it here.
        zeros, present = Nodes("ortsweep/no_gradient"), {each.name for each in graph.output}
        for name in copies.values():
            if name in trainable and gradient_of(name) not in present:
                zeros.Mul(name, np.float32(0), output=gradient_of(name))
                graph.output.append(declare(gradient_of(name), np.float32, self._facts[name].shape))
        graph.node.extend(zeros.made)
        return model
