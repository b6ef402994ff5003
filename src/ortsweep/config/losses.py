"""What the config must know of each loss, which its module in `objectives/` states as RULES.

The Snakefile checks configs, and must not import what a loss needs for its work. So RULES is read from the module's
text, and its arguments must be literals.
"""

import ast
import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticKnownError

from ortsweep.importing import split_name

USUAL_LOSS = "cross_entropy"


@dataclass(frozen=True, kw_only=True)
class LossRules:
    """The settings that go with a loss."""

    figures: Mapping[str, str] = field(default_factory=dict)  # its metrics, and whether their "min" or "max" is best
    on_request: tuple[str, ...] = ()  # the built-in functions that `metrics` may name
    tasks: tuple[str, ...] | None = ()  # the values of `model.task` that it goes with. None: all that have classes
    own_keys: tuple[str, ...] = ()  # that have no effect under a loss that does not list them
    has_labels: bool = True
    takes_mixup: bool = False
    has_dropout: bool = True
    grows_with_batch: bool = False  # its training loss does, with the global batch
    # So many consecutive samples are a group, unless the data's reader says more. Batches and epochs count groups.
    together: int = 1
    reads_data: bool = False  # its objective reads the data files, in place of the task
    # The keys of `loss_args` that are bound at run time, with their defaults. They are above 0, unless among `shares`.
    args: Mapping[str, float] = field(default_factory=dict)
    shares: tuple[str, ...] = ()  # which lie from 0 to 1
    scaling_args: tuple[str, ...] = ()  # that change the unit of the held-out loss
    compiled_args: tuple[str, ...] = ()  # the other keys, which shape the graph

    @property
    def declared_args(self) -> list[str]:
        return [*self.args, *self.compiled_args]

    @property
    def takes_teacher(self) -> bool:
        """Whether `loss_args.teacher` names a second Hugging Face model, which runs beside the one that trains."""
        return "teacher" in self.compiled_args

    def compiled(self, loss_args: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of the arguments that shape the graph."""
        return {name: value for name, value in loss_args.items() if name not in self.args}


# Which of the figures a function has follows from its labels, so the config allows them all.
_OF_A_FUNCTION = LossRules(
    figures={"accuracy": "max", "perplexity": "min", "macro_f1": "max", "rmse": "min", "mae": "min", "r2": "max"},
    on_request=("roc_auc", "top5_accuracy"),
    tasks=(
        *("causal_lm", "masked_lm", "seq2seq_lm"),
        *("sequence_classification", "token_classification", "image_classification"),
    ),
    own_keys=("class_axis",),
)


def is_function(loss: object) -> bool:
    """Whether a value of `loss` names the user's own, as `file.py:function` or `module:function`."""
    return isinstance(loss, str) and all(split_name(loss))


def rules_of(loss: str) -> LossRules:
    """Returns the rules of a built-in loss, or of the user's function."""
    return _OF_A_FUNCTION if is_function(loss) else losses()[loss]


def losses() -> Mapping[str, LossRules]:
    """Returns the rules of each built-in loss by its name, the usual one first."""
    return _losses_in(tuple(importlib.import_module("ortsweep.objectives").__path__))


@functools.cache
def _losses_in(folders: tuple[str, ...]) -> dict[str, LossRules]:
    paths = [path for folder in folders for path in Path(folder).glob("*.py")]
    paths.sort(key=lambda path: (path.stem != USUAL_LOSS, path.stem))
    return {path.stem: rules for path in paths if (rules := _rules_in(path))}


def _rules_in(path: Path) -> LossRules | None:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign(targets=[ast.Name("RULES")], value=ast.Call(keywords=keywords)):
                return LossRules(**{str(each.arg): ast.literal_eval(each.value) for each in keywords})
    return None


def _known(name: object) -> object:
    if name not in list(losses()) and not is_function(name):
        raise PydanticKnownError("literal_error", {"expected": ", ".join([*losses(), "file.py:function"])})
    return name


_SCHEMA: dict[str, Any] = {"anyOf": [{"enum": [*losses()]}, {"type": "string", "pattern": "^.+:[^:]+$"}]}
Loss = Annotated[str, BeforeValidator(_known), Field(json_schema_extra=_SCHEMA)]
