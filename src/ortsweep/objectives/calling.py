"""Imports and calls the function that `loss` names. It runs the user's code, so training never imports this."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from ortsweep.config.secrets import revealed
from ortsweep.config.values import show
from ortsweep.data.loader.feed import IGNORED_LABEL
from ortsweep.errors import UserError, first_line, suggest
from ortsweep.importing import import_function, is_installed
from ortsweep.ir.loss_function import NUMBERS, LossForm

logger = logging.getLogger(__name__)


class Failure(UserError):
    """The function does not run on these tensors. It may on others."""


class Call:
    """The function, with `loss_args`. Raises UserError at once if they do not fit it."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        self.culprit, self._arguments = show("loss", name), dict(arguments)
        with self._blamed("could not be imported"):
            self.function = import_function(name, self.culprit)
        if inspect.isclass(self.function):
            raise UserError(f"{self.culprit} is a class. Name a function, or an instance of the class.")
        self._check_arguments()

    def _check_arguments(self) -> None:
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            given = signature.bind_partial(None, None).arguments
        except ValueError:  # it is native code, which has none
            return
        except TypeError:
            raise UserError(f"{self.culprit} must take the outputs and the labels as its first arguments.") from None
        others = [each for each in signature.parameters.values() if each.name not in given]
        named = {each.name: each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in others)
        for key, value in self._arguments.items():
            if key not in named and not takes_any:
                advice = suggest(key, named) if named else "It takes none."
                raise UserError(f"{show(f'loss_args.{key}', value)} is no argument of {self.culprit}. {advice}")
        for key, parameter in named.items():
            if isinstance(parameter.default, str) and self._arguments.get(key, "") is None:
                self._arguments[key] = "none"  # as in `reduction: none`, which the config has read as null
            if parameter.default is parameter.empty and key not in self._arguments:
                raise UserError(f"{self.culprit} needs the argument '{key}'. Set `loss_args.{key}`.")

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """It gets copies, which it may change."""
        with self._blamed("failed", outputs, labels), warnings.catch_warnings(action="ignore"):
            result = self.function(outputs.clone(), labels.clone(), **revealed(self._arguments))
        if not isinstance(result, Tensor):
            raise UserError(f"{self.culprit} returned {type(result).__name__}. Return one tensor of losses.")
        return result

    def total(self, outputs: Tensor, labels: Tensor, form: LossForm) -> Tensor:
        """Returns the sum of the losses that count."""
        counted = (labels != IGNORED_LABEL).reshape(len(labels), -1) | (form.like == NUMBERS)
        labels = labels if form.sees_ignored else labels * counted.view_as(labels)
        losses = self(outputs, labels if form.label_shape is None else labels.reshape(-1, *form.label_shape)).ravel()
        terms = counted.any(1) if form.is_per_sample else counted.ravel()
        return losses[terms].sum() if len(losses) == len(terms) else losses.sum()  # or it has left the others out

    @contextmanager
    def _blamed(self, what_happened: str, *given: Tensor) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            logger.debug("The traceback of the loss:", exc_info=True)
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if not x.filename.startswith("<") and not is_installed(Path(x.filename))]
            place = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
            tensors = f" {as_given(*given)}" if given else ""
            raise Failure(f"{self.culprit} {what_happened}{place}: {first_line(error)}.{tensors}") from None


def as_given(outputs: Tensor, labels: Tensor) -> str:
    """Returns a sentence for a message."""
    kind = str(labels.dtype).removeprefix("torch.")
    return f"It was given outputs {[*map(int, outputs.shape)]} and {kind} labels {[*map(int, labels.shape)]}."
