"""The hash by which checkpoints and results know their model: its initial weights, and what it computes from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, ValueInfoProto

from ortsweep.compiler.fingerprints import fingerprint, hash_of_tensor
from ortsweep.compiler.frontend.batch_norm import has_frozen_batch_norm, moving_batch_norms
from ortsweep.ir.edit import copy_of
from ortsweep.ir.exported import LIMIT_KEY, STATE_KEY, fix_sequence_length, read_metadata
from ortsweep.ir.model_file import hash_graph
from ortsweep.ir.program import PARAMETERS_KEY
from ortsweep.store import migrate, records

_INHERITED = "identity.json"  # beside an export


@dataclass(frozen=True)
class ModelIdentity:
    """Who a model is, before the data has had its say."""

    own: str  # the hash of this file's model
    inherited: str  # the same, unless the file is an export that has replaced an equivalent one
    former: Sequence[str]  # what earlier releases called it
    stored: frozenset[str]  # the hashes of that kind which stored trials have

    def hash(
        self, trained_tokens: Sequence[int] = (), shifts_labels: bool = False, quantized: Sequence[str] = ()
    ) -> str:
        """Returns the hash for a model in which these tokens' rows train, and these layers are quantized."""

        def marked(digest: str) -> str:
            for mark in filter(None, [[*trained_tokens], "shifted" * shifts_labels, [*quantized]]):
                digest = hashlib.sha256(f"{digest} {mark}".encode()).hexdigest()
            return digest

        return migrate.hash_of_model(marked(self.inherited), map(marked, self.former), self.stored)

    def pass_on(self, heir: "ModelIdentity", export: Path) -> None:
        """Records that the model in the file `export` is this one, though its graph is another."""
        records.write(export.with_name(_INHERITED), {"of": heir.own, "is": self.inherited, "former": self.former})


def identify(
    path: Path, forward: ModelProto, evaluation: ModelProto | None, is_our_export: bool, output_dir: Path | None
) -> ModelIdentity:
    """Hashes the graphs that `load_model` has read from `path`. The trials in `output_dir` keep the hash they have."""
    modes = [copy_of(each) for each in (forward, evaluation) if each]
    for mode in modes:
        fix_sequence_length(mode)
    moving = moving_batch_norms(forward, is_our_export)
    own, stored = _of_computation(modes, is_our_export), migrate.former_hashes_in(output_dir)
    record = records.read_if_whole(path.with_name(_INHERITED)) if is_our_export else {}
    inherited, former = (record["is"], record["former"]) if record.get("of") == own else (own, [])
    if stored:
        of_bytes = hashlib.sha256()
        for mode in modes:
            hash_graph(mode.graph, of_bytes)
        most_tokens = read_metadata(forward, LIMIT_KEY)
        former = [*former, migrate.former_hash(of_bytes, has_frozen_batch_norm(forward, moving), most_tokens)]
    return ModelIdentity(own, inherited, [*dict.fromkeys(former)], stored)


def _of_computation(modes: Sequence[ModelProto], is_our_export: bool) -> str:
    """Nothing is computed, so the hash is the same on every machine."""
    forward, weights = modes[0], {each.name: each for mode in modes for each in mode.graph.initializer}
    parts: list[object] = [{name: hash_of_tensor(weights[name]) for name in sorted(weights)}]
    parts += [sorted(read_metadata(forward, key, [])) for key in (PARAMETERS_KEY, STATE_KEY)]
    # The limit is part of each trial's `model.onnx`. A BatchNorm's mode means something only in our own export.
    parts += [read_metadata(forward, LIMIT_KEY), is_our_export]
    for graph in (mode.graph for mode in modes):
        parts += [[*map(_declared, graph.input)], [*map(_declared, graph.output)], fingerprint(graph, with_stops=True)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _declared(value: ValueInfoProto) -> tuple[str, int, list[int]]:
    tensor = value.type.tensor_type
    return value.name, tensor.elem_type, [axis.dim_value for axis in tensor.shape.dim]
