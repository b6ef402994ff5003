"""A Hugging Face model as a module that `export` can trace: tensors in, logits out, under transformers' names."""

import copy
import inspect
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch

from ortsweep.adapters.embedded import loading_no_adapter, merge_adapter
from ortsweep.capture import fitting
from ortsweep.capture.lazy_loading import check_quantization, loading_lazily
from ortsweep.capture.lazy_weights import make_real, stored_form
from ortsweep.capture.module_state import buffers_restored
from ortsweep.capture.own_loss import logits_and_own_loss
from ortsweep.capture.separation import attending_within_documents, keeps_documents_apart
from ortsweep.config.settings import Model
from ortsweep.config.values import show
from ortsweep.data.hub import import_transformers
from ortsweep.data.model_config import set_setting, setting_of
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, TOKEN_TYPE_IDS
from ortsweep.errors import UserError, list_some, suggest
from ortsweep.ir.exported import OWN_LOSS
from ortsweep.ir.stored_tensors import Stored
from ortsweep.store.pretrained import Pretrained
from ortsweep.tasks import task_named
from ortsweep.tasks.task import Task

logger = logging.getLogger(__name__)

# Eager attention is plain products and a softmax, which have gradients in ONNX.
_BUILDING = {"trust_remote_code": False, "dtype": torch.float32, "attn_implementation": "eager"}
_FIXED_ARGUMENTS = {
    "the labels decide the classes": ("num_labels", "id2label", "label2id"),
    "`loss` decides that": ("problem_type", "loss_type"),
    "weights are float32, and `use_mixed_precision` narrows the products": ("dtype", "torch_dtype"),
    "ortsweep never runs a model's own code": ("trust_remote_code", "auto_map"),
    "write the model's name as NAME@REVISION": ("revision",),
    "put a token in the environment variable HF_TOKEN": ("token",),
    "the export decides that": (
        *("attn_implementation", "_attn_implementation", "use_cache", "return_dict"),
        *("output_attentions", "output_hidden_states", "ignore_mismatched_sizes"),
    ),
}


class Wrapper(torch.nn.Module):
    """Wraps a Hugging Face model so that it returns only its logits, and its weights keep their names."""

    pretrained: Any
    adds_to_loss = False  # then training mode also returns OWN_LOSS
    is_seeded = True  # unless no value of it is drawn at random

    def __init__(
        self, model: Any, settings_read: set[str], fresh: Collection[str] = (), task: Task | None = None
    ) -> None:
        super().__init__()
        # As a child, the model would put its attribute's name before every weight's. So its children are adopted.
        self._modules, self._parameters, self._buffers = model._modules, model._parameters, model._buffers
        self.__dict__["pretrained"] = model
        self.settings_read = settings_read
        self.fresh = set(fresh)  # the weights that a pretrained model lacks, and that come from the seed
        self.task = task or Task()
        named = model.named_parameters(remove_duplicate=False)
        self.in_files: dict[str, Stored] = {name: stored for name, x in named if (stored := stored_form(x))}

    def train(self, mode: bool = True) -> "Wrapper":
        self.pretrained.train(mode)
        return super().train(mode)

    def forward(self, **inputs: torch.Tensor) -> Any:
        arguments = self.task.arguments(self.pretrained.config, inputs)
        if self.adds_to_loss and self.pretrained.training:
            return dict(zip(("logits", OWN_LOSS), logits_and_own_loss(self.pretrained, arguments), strict=True))
        return self.task.output(self.pretrained(**arguments), inputs)

    def around(self, config: Any) -> "Wrapper":
        """Returns the same wrapper around a new model of this class, with another config and random weights."""
        options = {key: value for key, value in _BUILDING.items() if key != "trust_remote_code"}
        other = type(self)(type(self.pretrained)._from_config(config, **options), self.settings_read, (), self.task)
        vars(other).update({key: value for key, value in vars(self).items() if key == "separates"})
        return other

    def optional_inputs(self) -> list[str]:
        """Those that the model takes if the data has them."""
        return []


class Logits(Wrapper):
    """The wrapper of a model that reads tokens."""

    separates = False  # the key `data.separate_documents`

    def forward(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        **of_the_task: torch.Tensor,
    ) -> Any:
        padding = getattr(self.pretrained.config, "pad_token_id", None)
        if attention_mask is None:
            # Without a mask, transformers searches for packed sequences with an operator that cannot be exported.
            attention_mask = torch.ones_like(input_ids)
        elif padding is not None:
            # A classifier on a causal model finds a text's end by this token, and not by the mask.
            input_ids = input_ids.masked_fill(attention_mask == 0, padding)
        given = {TOKEN_TYPE_IDS: token_type_ids, POSITION_IDS: position_ids}
        others = {name: x for name, x in given.items() if x is not None and self._accepts(name)}
        with nullcontext() if position_ids is None else attending_within_documents(position_ids, attention_mask):
            return super().forward(input_ids=input_ids, attention_mask=attention_mask, **others, **of_the_task)

    def optional_inputs(self) -> list[str]:
        has_types = self._accepts(TOKEN_TYPE_IDS) and setting_of(self.pretrained.config, "type_vocab_size")
        return [ATTENTION_MASK, *[TOKEN_TYPE_IDS] * bool(has_types), *[POSITION_IDS] * self.separates]

    def _accepts(self, name: str) -> bool:
        return name in inspect.signature(self.pretrained.forward).parameters


def load(source: Pretrained, settings: Model, outputs: int | None, description: Mapping[str, Any]) -> Wrapper:
    """Builds a model with the head for its task, and loads the weights that `source` has.

    `outputs` is a classifier's width. The matrices in its safetensors files come as lazy weights. All weights that it
    lacks come from torch's generator.
    """
    transformers, task = import_transformers(source), task_named(str(settings.task))
    config = _config(transformers, source, settings.args)
    classes = {"id2label": config.id2label, "label2id": config.label2id}
    if source.kind == "config":
        vars(config).pop("quantization_config", None)
    if type(config) not in getattr(transformers, task.auto_mapping):
        raise UserError(
            f"{source} is a {config.model_type} model, which transformers does not offer for "
            f"{show('model.task', settings.task)}. Choose another model or task."
        )
    if task.classifies:
        config.num_labels = outputs
    if source.kind == "config" and (size := description.get("vocabulary_size")):
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, size)
    task = task.for_model(source, config, description)
    task.configure(config, description)

    if source.kind == "config" and not settings.fresh_weights:
        logger.warning("%s has no weights, so all start at random. Set `model.fresh_weights: true` to confirm.", source)
    with _recording_reads(config) as read:
        if source.kind == "config":  # no weight is newer than another, so none counts as fresh
            model = getattr(transformers, task.auto_class).from_config(config, **_BUILDING)
            fresh, is_seeded = list[str](), True
        else:
            model, fresh, is_seeded = _from_files(source, task, config, description)
    model.config.use_cache, model.config.return_dict = False, True
    fitting.stop_after_answers(model, description)
    if task.classifies and source.kind == "model":
        if fresh:
            fitting.warn_of_lost_head(source, classes, description)
        else:
            fitting.arrange_head(source, model, classes, description)
    module = (Logits if INPUT_IDS in task.inputs else Wrapper)(model, read, fresh, task)
    module.is_seeded = is_seeded
    if isinstance(module, Logits):
        module.separates = description.get("separate_documents", False)
    return module


def _from_files(
    source: Pretrained, task: Task, config: Any, description: Mapping[str, Any]
) -> tuple[Any, list[str], bool]:
    """Returns the model, the weights that the files lack, and whether loading it drew random numbers."""
    transformers = import_transformers(source)
    rows = fitting.tokens_needed(source, config, description) if INPUT_IDS in task.inputs else None
    padding = fitting.take_added_padding(config, rows) if rows else None
    turns_four_bits = vars(config).pop("quantization_config", None) and _has_conv1d(transformers, task, config)
    chance = torch.get_rng_state()
    with loading_lazily(transformers, bool(turns_four_bits)), loading_no_adapter(transformers):
        model, loading = getattr(transformers, task.auto_class).from_pretrained(
            source.folder,
            config=config,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_BUILDING,
        )
    is_seeded = not torch.equal(chance, torch.get_rng_state())
    make_real(model, lambda tensor: source.has_adapter or not isinstance(tensor, torch.nn.Parameter))
    model, whole = merge_adapter(source, model)
    loading["missing_keys"] = [name for name in loading["missing_keys"] if whole.isdisjoint(name.split("."))]
    fresh = _report_fresh_weights(source, model, loading, new_head=task.has_own_head)
    if rows:
        fitting.grow_embedding(source, model, rows)
    if padding is not None:
        set_setting(model.config, "pad_token_id", padding)
    return model, fresh, is_seeded


def _has_conv1d(transformers: ModuleType, task: Task, config: Any) -> bool:
    with torch.device("meta"):
        blank = getattr(transformers, task.auto_class).from_config(copy.deepcopy(config), **_BUILDING)
    return any(isinstance(each, transformers.pytorch_utils.Conv1D) for each in blank.modules())


def _config(transformers: ModuleType, source: Pretrained, arguments: Mapping[str, Any]) -> Any:
    stored, _ = transformers.PreTrainedConfig.get_config_dict(source.folder, local_files_only=True)
    if stored.get("auto_map") and stored.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UserError(f"{source} needs its own Python code, which ortsweep never runs. Load it in a `model.factory`.")
    if quantization := stored.get("quantization_config"):
        check_quantization(source, quantization)
    for reason, fixed in _FIXED_ARGUMENTS.items():
        for key in arguments.keys() & fixed:
            raise UserError(f"`model.args.{key}` cannot be set: {reason}. Remove it.")

    config, unused = transformers.AutoConfig.from_pretrained(
        source.folder, local_files_only=True, trust_remote_code=False, return_unused_kwargs=True, **arguments
    )
    known = _settings_in(config).difference(*_FIXED_ARGUMENTS.values(), ["_name_or_path"])
    for key in arguments:
        if key in unused or key not in known:
            raise _no_setting(source, key, arguments[key], known)
        if key in config.sub_configs and isinstance(arguments[key], Mapping):
            plain = transformers.AutoConfig.from_pretrained(source.folder, local_files_only=True)
            inner = {f"{key}.{name}" for name in _settings_in(getattr(plain, key) or getattr(config, key))}
            for name in (name for name in arguments[key] if f"{key}.{name}" not in inner):
                raise _no_setting(source, f"{key}.{name}", arguments[key][name], inner)
    return config


def _settings_in(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map}


def _no_setting(source: Pretrained, key: str, value: Any, known: Collection[str]) -> UserError:
    rates = [name for name in sorted(known) if "drop" in name and "drop" in key]
    advice = f"Its dropout rates are {list_some(rates)}." if rates else suggest(key, sorted(known))
    return UserError(f"{show(f'model.args.{key}', value)} is not a setting of {source}. {advice}")


@contextmanager
def _recording_reads(config: Any) -> Iterator[set[str]]:
    """A config holds the settings of all its model's heads. Only watching tells which of them this head uses."""
    kind: Any = type(config)
    read: set[str] = set()
    original = kind.__getattribute__

    def recording(self: Any, name: str) -> Any:
        read.add(name)
        return original(self, name)

    kind.__getattribute__ = recording
    try:
        yield read
    finally:
        kind.__getattribute__ = original


def is_in_body(model: Any, tensor: str) -> bool:
    """Whether a tensor is no part of the head. T5 and CLIP have no module for their body, so their head is sought."""
    if model.base_model is not model:
        return tensor.startswith(f"{model.base_model_prefix}.")
    head = getattr(model, "classifier", None) or getattr(model, "qa_outputs", None) or model.get_output_embeddings()
    return model.get_submodule(tensor.rpartition(".")[0]) is not head


def _report_fresh_weights(source: Pretrained, model: Any, loading: Mapping[str, Any], new_head: bool) -> list[str]:
    for name, stored, needed in sorted(loading["mismatched_keys"]):
        if is_in_body(model, name):
            raise UserError(
                f"{source} stores '{name}' as {list(stored)}, but its settings make it {list(needed)}. "
                "Remove the size from `model.args`, or correct config.json."
            )
    fresh = sorted({*loading["missing_keys"], *(name for name, _, _ in loading["mismatched_keys"])})
    if fresh:
        # A pooler is part of the head in all but its name.
        others = (name for name in fresh if "pooler" not in name.split("."))
        level = logging.WARNING if any(is_in_body(model, name) or not new_head for name in others) else logging.INFO
        logger.log(level, "These weights are not from %s, and start at random: %s.", source, list_some(fresh))
    return fresh


def keep_own_loss(module: Logits, inputs: Mapping[str, torch.Tensor]) -> None:
    """Has a language model return what it adds to its loss in training, if it adds anything."""
    if not module.task.has_own_head and module.pretrained.get_output_embeddings() is not None:
        module.adds_to_loss = True
        with torch.no_grad(), torch.random.fork_rng([]), buffers_restored(module):
            module.adds_to_loss = bool(module.train()(**inputs)[OWN_LOSS])


def check_arguments(settings: Model, module: Wrapper, batches: Iterable[Mapping[str, torch.Tensor]]) -> None:
    """Refuses arguments that the model ignores on all of the batches. One may matter only for long texts."""
    config, read = module.pretrained.config, set(module.settings_read)

    def ignored() -> list[str]:
        used = {config.attribute_map.get(name, name) for name in read}
        return [key for key in settings.args if config.attribute_map.get(key, key) not in used]

    for inputs in itertools.takewhile(lambda _: ignored(), batches):
        with torch.no_grad(), _recording_reads(config) as in_this_run:
            module.train()(**inputs)
            module.eval()(**inputs)
        read |= in_this_run
    for key in ignored():
        raise UserError(
            f"{show(f'model.args.{key}', settings.args[key])} has no effect: {type(module.pretrained).__name__} "
            "does not use it. Remove it."
        )


def check_behaviour(source: Pretrained, module: Wrapper, inputs: Mapping[str, torch.Tensor]) -> None:
    """Runs the model, and refuses one that does not suit its task, or that looks from one document into another."""
    module.eval()
    if isinstance(module, Logits) and module.separates and not keeps_documents_apart(module, inputs):
        raise UserError(
            f"`data.separate_documents: true` does not work with {source}, in which a document would still depend on "
            "those before it. Remove it, or set `data.pack: false`."
        )
    module.task.check(source, module, inputs)


def switch_off_caches(module: torch.nn.Module) -> None:
    """Tells every transformers model within a factory's module that it need not keep keys and values for generating."""
    for part in module.modules():
        config: Any = vars(part).get("config")
        if type(part).__module__.startswith("transformers.") and getattr(config, "use_cache", False):
            config.use_cache = False
