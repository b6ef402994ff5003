"""A model's weights and optimizer, and one update of them."""

import math
from typing import NamedTuple

import numpy as np
import onnx
import torch

from ortsweep.config.trial import Trial
from ortsweep.data.feed import LABELS, Feed, counted_labels, pieces
from ortsweep.data.order import SampleOrder
from ortsweep.data.pb import Batch
from ortsweep.data.randomness import dropout_keys
from ortsweep.data.shards import Shards
from ortsweep.graph import program as names
from ortsweep.graph.facts import fix_batch_size
from ortsweep.graph.model_file import read_weights
from ortsweep.graph.native.library import native_library
from ortsweep.graph.program import Program
from ortsweep.graph.segments import accumulate
from ortsweep.graph.weights import matching
from ortsweep.optim.flat import FlatOptimizer, Rule
from ortsweep.optim.loss_scale import LossScale
from ortsweep.optim.schedule import learning_rate
from ortsweep.training.executor import Executor
from ortsweep.training.flat import FlatLayout
from ortsweep.training.performance import Performance


class Step(NamedTuple):
    learning_rate: float
    grad_norm: float
    loss_scale: float
    may_overflow: bool  # a dynamic scale that can still halve makes an overflow routine


class Learner:
    def __init__(self, trial: Trial, program: Program, threads: int, performance: Performance) -> None:
        self._settings = settings = trial.settings
        self._program, self._performance = program, performance
        assert settings.global_batch_size and settings.batch_size, "resolved settings have both"
        self._pieces = list(pieces(settings.global_batch_size, settings.batch_size, program.fixed_batch_size))

        shards = Shards(trial.train_folder)
        self._feed = Feed(shards, program.inputs)
        self._label_feed = Feed(shards, [each for each in program.inputs if each.name == LABELS] or program.inputs)
        self._order = SampleOrder(len(shards), settings.global_batch_size, settings.seed, settings.shuffle_data)
        epochs_in_updates = (settings.num_epochs or 0) * len(shards) / settings.global_batch_size
        self.total_updates = settings.num_updates or max(1, math.ceil(round(epochs_in_updates, 6)))
        self.last_batch: Batch = {}

        self.layout, frozen, state = map(FlatLayout, (program.trainable, program.frozen, program.state))
        flat_weights, flat_gradients, self._state = self.layout.zeros(), self.layout.zeros(), state.zeros()
        self._state_before_update = state.zeros()
        self.tensors = self.layout.views(flat_weights) | frozen.views(frozen.zeros()) | state.views(self._state)
        self.gradients = self.layout.views(flat_gradients)
        for name, initial in read_weights(trial.artifacts_folder / names.INFERENCE_MODEL, self.tensors).items():
            self.tensors[name].numpy()[...] = initial

        self.loss_scale = LossScale(settings.loss_scale)
        self._weights = flat_weights
        self._half_weights = self.layout.zeros(getattr(torch, program.narrow_type)) if program.narrow_type else None
        self.refresh_half_weights()
        self.optimizer = FlatOptimizer(
            self._rule(),
            flat_weights,
            flat_gradients,
            self.layout.ranges,
            self._decays(),
            half_weights=self._half_weights,
        )
        self._loss_sum, self._loss_weight = torch.zeros(()), torch.zeros(())
        buffers = {names.LOSS_SUM: self._loss_sum, names.LOSS_WEIGHT: self._loss_weight, **self.tensors}
        for name, gradient in self.gradients.items():
            buffers[names.gradient_of(name)] = buffers[names.gradient_so_far(name)] = gradient
        buffers |= {output: self.tensors[name] for name, output in program.next_state.items()}
        if self._half_weights is not None:
            buffers |= {names.half_copy(name): half for name, half in self.layout.views(self._half_weights).items()}
        self._flat_gradients = flat_gradients
        self.target = "native" if "native" in program.segments and native_library() else "cpu"
        segments = [onnx.load(trial.artifacts_folder / file) for file in program.segments[self.target]]
        for segment in segments:
            fix_batch_size(segment, len(self._pieces[0][0]))
            if len(self._pieces) > 1:
                accumulate(segment, program.trainable)
        self._executor = Executor(segments, buffers, threads)

    def refresh_half_weights(self) -> None:
        """After weights were loaded. In training, the update kernel writes the half copy."""
        if self._half_weights is not None:
            self._half_weights.copy_(self._weights)

    def _rule(self) -> Rule:
        given = self._settings.optimizer.model_dump(exclude={"weight_decay", "no_decay"}, exclude_none=True)
        given.update(name=self._settings.training_optimizer_name.lower(), max_norm=self._settings.optimizer.max_norm)
        return Rule(**given)

    def _decays(self) -> list[float]:
        optimizer, shapes = self._settings.optimizer, self._program.trainable
        if optimizer.no_decay is None:
            exempt = {name for name, shape in shapes.items() if len(shape) < 2}
        else:
            exempt = matching("optimizer.no_decay", optimizer.no_decay, self.tensors)
        return [0.0 if name in exempt else optimizer.weight_decay or 0.0 for name in shapes]

    def arrays(self) -> dict[str, np.ndarray]:
        """Every weight and running statistic. The arrays are views, which training changes."""
        return {name: tensor.numpy() for name, tensor in self.tensors.items()}

    def compute_gradients(self, update: int) -> float:
        """Leaves the global batch's mean gradient, times the loss scale, in `gradients`. Returns its mean loss."""
        seed, loss_kind = self._settings.seed, self._program.loss
        self._state_before_update.copy_(self._state)
        with self._performance.timing("data"):
            samples = self._order.indices(update)
            keys = dropout_keys(seed, update, np.arange(len(samples)))
            (first, share), *later = self._pieces
            self.last_batch = self._feed.batch(samples[first])
            count = share * counted_labels(loss_kind, self.last_batch)
            count += sum(part * counted_labels(loss_kind, self._label_feed.batch(samples[at])) for at, part in later)
        if later:
            self._flat_gradients.zero_()

        loss = 0.0
        for number, (positions, share) in enumerate(self._pieces):
            if number:
                with self._performance.timing("data"):
                    self.last_batch = self._feed.batch(samples[positions])
            weight = share / (count or 1)
            with self._performance.timing("compute"):
                torch.mul(self.loss_scale.value[0], weight, out=self._loss_weight)
                self._executor.run(self.last_batch | {names.DROPOUT_KEYS: keys[positions], names.UPDATE_KEY: keys[:1]})
            loss += weight * self._loss_sum.item()
        return loss

    def apply_gradients(self, update: int) -> Step:
        schedule = self._settings.lr_params
        rate = learning_rate(
            update,
            self.total_updates,
            initial_lr=schedule.initial_lr,
            warmup_ratio=schedule.warmup_ratio,
            warmup_mode=schedule.warmup_mode,
            min_lr=schedule.min_lr,
        )
        with self._performance.timing("optimizer"):
            self.optimizer.step(rate, self.loss_scale.value)
            step = Step(rate, self.optimizer.grad_norm.item(), self.loss_scale.value.item(), self.loss_scale.can_halve)
            self.loss_scale.update(self.optimizer.grad_norm)
        if not math.isfinite(step.grad_norm):
            self._state.copy_(self._state_before_update)
        return step
