"""TensorBoard scalars and histograms."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from ortsweep.config.settings import Settings
from ortsweep.ir.globs import matching
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.training.learner import Learner


class TensorBoardLog:
    """Writes a trial's events into `folder`. Every rank has one, to bring its fragments; rank 0's writes."""

    def __init__(self, settings: Settings, folder: Path, artifacts: Path, learner: Learner, first_update: int) -> None:
        self._learner, self._scalar_names, self._rate_name = (
            learner,
            settings.scalar_names,
            settings.lr_params.feed_name,
        )
        self._histogram_names, self._histogram_period = settings.histogram_names, settings.histogram_period
        self._writer = None
        self._choose_histograms(artifacts, learner.machine.threads)
        if learner.mesh.world.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # takes a while to import

            # Events from first_update on, of an attempt that was killed, are hidden.
            self._writer = SummaryWriter(str(folder), purge_step=first_update)

    def _choose_histograms(self, artifacts: Path, threads: int) -> None:
        asked, program = self._histogram_names, self._learner.program
        patterns = [name for name in asked if name not in ("weights", "gradients")]
        graph = onnx.load(artifacts / EVAL_MODEL) if patterns else onnx.ModelProto()
        computed = [name for node in graph.graph.node if node.op_type != "Constant" for name in node.output]
        gradients = {f"{name}_grad": name for name in program.trainable}
        chosen = matching("histogram_names", patterns, [*program.shapes, *computed], by_name_only=gradients)

        self._weights = [name for name in program.shapes if "weights" in asked or name in chosen]
        self._gradients = [name for key, name in gradients.items() if "gradients" in asked or key in chosen]
        activations = [name for name in computed if name in chosen]
        self._activations = sessions.watching(graph, activations, threads) if activations else None

    def add_histograms(self, update: int) -> None:
        """Logs the histograms if they are due. Call it before the optimizer's step, which overwrites the gradients."""
        learner, state = self._learner, self._learner.state
        is_due = update % self._histogram_period == 0 or update in (1, learner.total_updates)
        if not is_due or not self._histogram_names:
            return
        for name, values in state.whole("weights", self._weights):
            self._histogram(f"weights/{name}", values, update)
        for name, values in state.whole("gradients", self._gradients):
            self._histogram(f"gradients/{name}", values / learner.loss_scale.value.item(), update)
        if self._activations and (weights := dict(state.whole("weights", learner.program.shapes))):
            for name, values in sessions.run(self._activations, weights | learner.batches.last).items():
                self._histogram(f"activations/{name}", values, update)

    def _histogram(self, tag: str, values: np.ndarray, update: int) -> None:
        # TensorBoard's buckets end near 1e20.
        if self._writer and len(drawable := values[np.abs(values.astype(np.float32)) < 1e19]):
            self._writer.add_histogram(tag, drawable, update)

    def add_update(self, row: Mapping[str, float]) -> None:
        known = {self._rate_name: row["learning_rate"], **row}
        self.add_scalars({name: known[name] for name in self._scalar_names}, int(row["update"]))

    def add_scalars(self, values: Mapping[str, float], update: int) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(name, value, update)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
