"""The function that `loss` names, as the export and the compiler ask it. Notes all that it reads."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from ortsweep.capture.from_data import label_feature
from ortsweep.capture.losses.contract import find_form
from ortsweep.capture.losses.graph import trace_loss
from ortsweep.capture.losses.kinds import Labels
from ortsweep.capture.options import ExportOptions
from ortsweep.compiler.frontend.loss_function import Example
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.ir.loss_function import LossForm
from ortsweep.objectives.calling import Call
from ortsweep.store.delivered import refuse_own_winner
from ortsweep.store.description import read_description
from ortsweep.store.reads import WRITTEN, Reads
from ortsweep.store.sources import source_file
from ortsweep.store.watcher import Watcher
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


class UsersLoss:
    """The `LossCapture` of a trial. Making one imports the user's code."""

    def __init__(self, trial: Trial) -> None:
        self._settings, self._inputs, self._watcher = trial.settings, trial.inputs, Watcher()
        self._shards = Shards(trial.inputs.data.train)
        with self._watcher.watching():
            self._call = Call(self._settings.loss, self._settings.loss_args)

    def _labels(self, feature: str) -> Labels:
        data, description = self._settings.data, read_description(self._inputs.data.converted)
        return Labels(self._shards, feature, description, bool(data and data.missing == "drop"))

    def for_export(self, options: ExportOptions) -> ExportOptions:
        """Returns the options with the built-in loss that needs the same model."""
        labels = self._labels(label_feature(options, self._shards))
        with self._watcher.watching():
            like, outputs = labels.kind_and_outputs(self._call)
        return replace(options, loss=like, outputs=outputs)

    def kind_for(self, feature: str, outputs: Sequence[int]) -> str:
        labels = self._labels(feature)
        with self._watcher.watching():
            like = labels.kind_for(self._call, outputs)
        logger.info("%s has the labels, metrics and predictions of `loss: %s`.", self._call.culprit, like)
        return like

    def trace(self, example: Example) -> tuple[LossForm, ModelProto]:
        if example.form.own_labels is not None and (data := self._settings.data) and data.standardize_labels:
            raise UserError(
                "`data.standardize_labels: true` needs one output for each label, so that predictions can be put back "
                f"into their units. With {self._call.culprit} the model has more. Remove the key."
            )
        with self._watcher.watching():
            form = find_form(self._call, example)
            return form, trace_loss(self._call, example, form)

    def reads(self) -> Reads:
        """Hashes what the function has read so far, beside its own file."""
        output_dir, file = self._inputs.output_dir, source_file("loss", self._settings.loss)
        found = self._watcher.found(output_dir, file, self._settings.loss_args)
        found = {name: state for name, state in found.items() if state != WRITTEN}
        refuse_own_winner(output_dir, self._call.culprit, map(Path, found))
        return found
