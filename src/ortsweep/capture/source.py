"""Builds the PyTorch module that a config names. The export and the guard each call this, and get the same."""

import inspect
import itertools
import logging
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ortsweep.capture import huggingface
from ortsweep.capture.from_data import (
    count_outputs,
    example_inputs,
    factory_arguments,
    label_feature,
    pair_inputs,
    read_samples,
)
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.outputs import arranged_outputs
from ortsweep.compiler.short_samples import is_worth_shortening, shortened
from ortsweep.config.secrets import revealed
from ortsweep.config.values import show
from ortsweep.data.hub import import_transformers
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, first_line
from ortsweep.importing import import_function
from ortsweep.objectives import objective_named
from ortsweep.store.pretrained import Pretrained
from ortsweep.tasks import task_named

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The user's module, with example inputs. `output` and `loss` are the keys `model.output` and `loss`."""

    module: torch.nn.Module
    inputs: dict[str, Tensor]
    output: str | None = None
    loss: str = "cross_entropy"
    subject: str = "The model"  # of a message
    free_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # of the inputs, beside the batch

    @property
    def is_scripted(self) -> bool:
        """TorchScript is exported as it is, since no call within it can be watched. Only the guard checks it."""
        return isinstance(self.module, torch.jit.ScriptModule)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the module's weights and buffers, under every name that each has."""
        return self.module.state_dict(keep_vars=True) | dict(self.module.named_buffers(remove_duplicate=False))

    def for_trial_runs(self) -> "Source":
        """Returns the source with shortened texts if it is a Hugging Face model, whose code is alike at all lengths."""
        length = self.inputs[INPUT_IDS].shape[1] if isinstance(self.module, huggingface.Logits) else 0
        if not is_worth_shortening(length):
            return self
        rows = range(len(self.inputs[INPUT_IDS]))
        cut = [shortened({name: x[row, None].numpy() for name, x in self.inputs.items()}, length) for row in rows]
        return replace(self, inputs={name: torch.cat([torch.tensor(x[name]) for x in cut]) for name in self.inputs})

    def as_arguments(self, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Passes the required inputs by position, as a hook on the module expects, and the others by name."""
        if self.is_scripted:
            return [], dict(inputs)
        parameters = inspect.signature(type(self.module).forward).parameters.values()
        leading = itertools.takewhile(
            lambda x: x.name in inputs and x.default is x.empty and x.kind is not x.KEYWORD_ONLY, list(parameters)[1:]
        )
        named = dict(inputs)
        return [named.pop(each.name) for each in leading], named

    def run(self, inputs: Mapping[str, Tensor], training: bool) -> list[Tensor]:
        """Calls the module in that mode, on copies of the inputs. The first tensor returned is the loss's."""
        self.module.train(training)
        with warnings.catch_warnings(action="ignore"):  # the trace logs them, once
            positional, named = self.as_arguments({name: values.clone() for name, values in inputs.items()})
            result = self.module(*positional, **named)
        return list(arranged_outputs(result, self.output, self.loss).values())


def culprit_of(options: ExportOptions) -> str:
    """Returns the setting that names the model, for a message."""
    return str(options.pretrained) if options.pretrained else show("model.factory", options.model.factory)


def build_source(options: ExportOptions, shards: Shards) -> Source:
    """Calls the factory or loads the pretrained model, with new weights drawn from the seed."""
    torch.backends.mha.set_fastpath_enabled(False)  # it cannot be exported, and gives other values for padding
    pretrained = options.pretrained
    module, inputs = _from_pretrained(pretrained, options, shards) if pretrained else _from_factory(options, shards)
    source = Source(module, inputs, options.model.output, options.loss)
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        with blamed_on(culprit_of(options), "does not run on the training data"), torch.no_grad():
            source.run(inputs, training=False)
    return source


def _from_factory(options: ExportOptions, shards: Shards) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    culprit = culprit_of(options)
    with blamed_on(culprit, "could not be imported"):
        factory = import_function(str(options.model.factory), culprit)
    arguments = factory_arguments(factory, options, shards)

    torch.manual_seed(options.seed)
    np.random.seed(options.seed % 2**32)
    random.seed(options.seed)
    with blamed_on(culprit, f"failed with the arguments {arguments}"):
        made = factory(**revealed(arguments))
    module, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{culprit} returned {type(module).__name__}. Return a torch.nn.Module.")
    module = _unwrapped(module)
    if len({isinstance(each, torch.jit.ScriptModule) for each in module.modules()}) > 1:
        raise UserError(f"{culprit} returned a module that is partly TorchScript. Leave out `torch.jit.script`.")
    huggingface.switch_off_caches(module)
    takes_labels = objective_named(options.loss).output_is_loss
    return module, example_inputs(module, examples, shards, options.input_name_map, takes_labels)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """How the model is spread over devices, and whether it is compiled, is for the config to say."""
    inner = module.module if isinstance(module, torch.nn.DataParallel) else getattr(module, "_orig_mod", None)
    return module if inner is None else _unwrapped(inner)


def _from_pretrained(
    source: Pretrained, options: ExportOptions, shards: Shards
) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    outputs, task = options.outputs, task_named(str(options.model.task))
    if task.classifies:
        outputs = count_outputs(options, shards, label_feature(options, shards))
        if outputs == 1 and objective_named(options.loss).has_classes:
            raise UserError("The training labels name only one class. Give samples of at least two.")
    with blamed_on(str(source), "could not be loaded"):
        import_transformers(source)  # first, in case an import draws random numbers
        torch.manual_seed(options.seed)
        module = huggingface.load(source, options.model, outputs, options.description)
    pairs = pair_inputs([*task.inputs], module.optional_inputs(), shards, options.input_name_map)
    inputs = read_samples(shards, pairs, np.arange(2))
    return module, {name: x.long() for name, x in inputs.items()} if INPUT_IDS in inputs else inputs


@contextmanager
def blamed_on(culprit: str, what_happened: str) -> Iterator[None]:
    """Turns an exception of the user's code into one line, and logs its traceback."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        logger.info("The model's traceback:", exc_info=True)
        raise UserError(
            f"{culprit} {what_happened}: {first_line(error)}. "
            "The rule's log has the traceback, as does `ortsweep check --verbose`."
        ) from None
