"""TensorBoard scalars and histograms."""

from collections.abc import Mapping

import numpy as np
import onnx

from ortsweep.ir.globs import matching
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner


class Board:
    """Every rank has one, to bring its share of the tensors. Rank 0's writes."""

    def __init__(self, trial: Trial, learner: Learner, first_update: int, threads: int) -> None:
        self._settings, self._learner = trial.settings, learner
        self._writer = None
        self._choose_histograms(trial, threads)
        if learner.mesh.world.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # takes a while to import

            # Events from first_update on, of an attempt that was killed, are hidden.
            self._writer = SummaryWriter(f"{trial.settings.log_dir}/{trial.name}", purge_step=first_update)

    def _choose_histograms(self, trial: Trial, threads: int) -> None:
        asked, program = self._settings.histogram_names, self._learner.program
        patterns = [name for name in asked if name not in ("weights", "gradients")]
        graph = onnx.load(trial.artifacts_folder / EVAL_MODEL) if patterns else onnx.ModelProto()
        computed = [name for node in graph.graph.node if node.op_type != "Constant" for name in node.output]
        gradients = {f"{name}_grad": name for name in program.trainable}
        chosen = matching("histogram_names", patterns, [*program.shapes, *computed], by_name_only=gradients)

        self._weights = [name for name in program.shapes if "weights" in asked or name in chosen]
        self._gradients = [name for key, name in gradients.items() if "gradients" in asked or key in chosen]
        activations = [name for name in computed if name in chosen]
        self._activations = sessions.watching(graph, activations, threads) if activations else None

    def histograms(self, update: int) -> None:
        """For between the backward pass and the step, which overwrites the gradients."""
        learner, held = self._learner, self._learner.held
        is_due = update % self._settings.histogram_period == 0 or update in (1, learner.total_updates)
        if not is_due or not self._settings.histogram_names:
            return
        for name, values in held.whole("weights", self._weights):
            self._histogram(f"weights/{name}", values, update)
        for name, values in held.whole("gradients", self._gradients):
            self._histogram(f"gradients/{name}", values / learner.loss_scale.value.item(), update)
        if self._activations and (weights := dict(held.whole("weights", learner.program.shapes))):
            for name, values in sessions.run(self._activations, weights | learner.batches.last).items():
                self._histogram(f"activations/{name}", values, update)

    def _histogram(self, tag: str, values: np.ndarray, update: int) -> None:
        # TensorBoard's buckets end near 1e20.
        if self._writer and len(drawable := values[np.abs(values.astype(np.float32)) < 1e19]):
            self._writer.add_histogram(tag, drawable, update)

    def step(self, row: Mapping[str, float]) -> None:
        known = {self._settings.lr_params.feed_name: row["learning_rate"], **row}
        self.scalars({name: known[name] for name in self._settings.scalar_names}, int(row["update"]))

    def scalars(self, values: Mapping[str, float], update: int) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(name, value, update)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
