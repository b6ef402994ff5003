"""TensorBoard scalars and histograms."""

from collections.abc import Mapping

import numpy as np
import onnx
from torch.utils.tensorboard import SummaryWriter

from ortsweep.config.trial import Trial
from ortsweep.graph import runtime
from ortsweep.graph.program import EVAL_MODEL
from ortsweep.graph.weights import matching
from ortsweep.training.learner import Learner


class Board:
    def __init__(self, trial: Trial, learner: Learner, first_update: int, threads: int) -> None:
        self._settings, self._learner = trial.settings, learner
        self._choose_histograms(trial, threads)
        # Events from first_update on, of an attempt that was killed, are hidden.
        self._writer = SummaryWriter(f"{trial.settings.log_dir}/{trial.name}", purge_step=first_update)

    def _choose_histograms(self, trial: Trial, threads: int) -> None:
        asked, learner = self._settings.histogram_names, self._learner
        patterns = [name for name in asked if name not in ("weights", "gradients")]
        graph = onnx.load(trial.artifacts_folder / EVAL_MODEL) if patterns else onnx.ModelProto()
        computed = [name for node in graph.graph.node if node.op_type != "Constant" for name in node.output]
        gradients = {f"{name}_grad": name for name in learner.gradients}
        chosen = matching("histogram_names", patterns, [*learner.tensors, *computed], by_name_only=gradients)

        self._weights = [name for name in learner.tensors if "weights" in asked or name in chosen]
        self._gradients = [name for key, name in gradients.items() if "gradients" in asked or key in chosen]
        activations = [name for name in computed if name in chosen]
        self._activations = runtime.watching(graph, activations, threads) if activations else None

    def histograms(self, update: int) -> None:
        """For between the backward pass and the step, which overwrites the gradients."""
        learner = self._learner
        if update % self._settings.histogram_period and update not in (1, learner.total_updates):
            return
        weights, scale = learner.arrays(), learner.loss_scale.value.item()
        activations = runtime.run(self._activations, weights | learner.last_batch) if self._activations else {}
        for name in self._weights:
            self._histogram(f"weights/{name}", weights[name], update)
        for name in self._gradients:
            self._histogram(f"gradients/{name}", learner.gradients[name].numpy() / scale, update)
        for name, values in activations.items():
            self._histogram(f"activations/{name}", values, update)

    def _histogram(self, tag: str, values: np.ndarray, update: int) -> None:
        # TensorBoard's buckets end near 1e20.
        if len(drawable := values[np.abs(values.astype(np.float32)) < 1e19]):
            self._writer.add_histogram(tag, drawable, update)

    def step(self, row: Mapping[str, float]) -> None:
        known = {self._settings.lr_params.feed_name: row["learning_rate"], **row}
        self.scalars({name: known[name] for name in self._settings.scalar_names}, int(row["update"]))

    def scalars(self, values: Mapping[str, float], update: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, update)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
