"""A trial's name, and the ids of the results that it shares with others, from what each setting says it affects.

Only values that differ from their defaults are hashed, so a new key renames nothing.
"""

import hashlib
import json
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal

from ortsweep.config import keys
from ortsweep.config.affects import Affects
from ortsweep.config.losses import is_function
from ortsweep.config.settings import Settings
from ortsweep.config.tasks import TASKS

Shared = Literal["data", "models", "artifacts", "guards"]  # the kinds of result that several trials can share

_UNORDERED = ("weights_to_train", "weights_not_to_train", "lora.targets", "optimizer.no_decay")
_BOUND_AT_RUN_TIME = ("seed", "lora.rank", "lora.alpha")
_NAME = Affects.WEIGHTS | Affects.LAYOUT | Affects.SCHEDULING


def digest_of(values: Any) -> str:
    """Hashes anything that JSON can hold into ten hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:10]


class Identity:
    """Says which other trials have the same weights, shards or graphs as one with these resolved settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        changed = keys.changed(settings.model_dump())
        if settings.lora:  # which differs from no LoRA even if all its keys have their defaults
            changed["lora.rank"] = settings.lora.rank
        if changed.get("data.pack"):  # `texts` gives the name that `true` gives
            changed["data.pack"] = True
        self._changed = changed | {key: sorted(set(changed[key])) for key in _UNORDERED if key in changed}

    def _affecting(self, what: Affects) -> dict[str, Any]:
        return {key: value for key, value in self._changed.items() if keys.AFFECTS[key] & what}

    @cached_property
    def _steering(self) -> dict[str, Any]:
        if not self._settings.is_steered_by_validation:
            return {}
        # The keys of `sweep` count by the metric that they select.
        given = {key: value for key, value in self._affecting(Affects.STEERING).items() if not key.startswith("sweep.")}
        return given | asdict(self._settings.watched_metric)

    @cached_property
    def name(self) -> str:
        """The trial's name: a few readable settings, and a hash of all that tell it from other trials."""
        settings = self._settings
        sizes = {
            "dp": settings.data_parallel_size,
            "tp": settings.horizontal_parallel_size,
            "pp": settings.pipeline_parallel_size,
        }
        words = [
            *(["perf"] if settings.is_perf_test else []),
            settings.training_optimizer_name.lower(),
            f"lr{settings.lr_params.initial_lr:g}".replace("+", ""),
            f"b{settings.global_batch_size}",
            *([f"lora{settings.lora.rank}"] if settings.lora else []),
            *(f"{word}{size}" for word, size in sizes.items() if size > 1),
            *([f"zero{settings.deepspeed_zero.stage}"] if settings.deepspeed_zero.stage else []),
            digest_of(self._affecting(_NAME) | self._steering),
        ]
        return "-".join(words)

    @cached_property
    def point(self) -> str:
        """An id that is the same for trials that differ only in their seed."""
        values = self._affecting(_NAME) | self._steering
        return digest_of({key: value for key, value in values.items() if key != "seed"})

    @cached_property
    def recipe(self) -> str:
        """An id that is the same for trials that differ only in layout and micro-batch. See `sweep/recipes.py`."""
        return digest_of(self._affecting(Affects.WEIGHTS) | self._steering)

    @cached_property
    def family(self) -> str:
        """An id that is the same for trials that run one program on the same kernels, and so can share a worker."""
        values = {key: x for key, x in self.values_for("guards").items() if key not in _BOUND_AT_RUN_TIME}
        return digest_of([values, bool(self._settings.lora)])

    @property
    def layout(self) -> dict[str, Any]:
        """The settings that decide which rank holds what, where they differ from their defaults."""
        return self._affecting(Affects.LAYOUT)

    def values_for(self, kind: Shared) -> dict[str, Any]:
        """Returns the settings that a shared result is made from, by dotted key, where they differ from defaults."""
        # The seed reaches an ONNX file only at run time, so all seeds share its artifacts, unless those hold adapters.
        is_seeded = self._settings.lora or not self._settings.model_path
        graph = Affects.GRAPH | Affects.EXPORT if is_seeded else Affects.GRAPH
        kinds = {
            "data": Affects.SHARDS,
            "models": Affects.EXPORT,
            "artifacts": graph,
            "guards": graph | Affects.KERNELS,
        }
        # By the task alone, since the conversion is not told the model unless it depends on it.
        task = TASKS.get(self._settings.model.task or "") if kind == "data" else None
        of_task = {key: self._changed[key] for key in (task.shards_depend_on if task else ()) if key in self._changed}
        values, rules = self._affecting(kinds[kind]) | of_task, self._settings.loss_rules
        if kind == "data" and rules.reads_data:
            values["loss"] = self._settings.loss
        if kind == "data" and self._settings.data and self._settings.data.has_automatic_context:
            model = self._settings.model  # for its limit
            values |= {"model.huggingface": model.huggingface} | ({"model.args": x} if (x := model.length_args) else {})
        # A function's arguments may decide how many outputs the model has.
        shaped = ("artifacts", "guards", *["models"] * is_function(self._settings.loss))
        if kind in shaped and (compiled := rules.compiled(self._settings.loss_args)):
            values["loss_args"] = compiled
        if kind == "models" and self._settings.teacher:
            values["loss_args"] = {"teacher": self._settings.teacher}
        return values | {"data.pack": data.pack} if "data.pack" in values and (data := self._settings.data) else values

    def id_of(self, kind: Shared) -> str:
        """Returns the name of a shared result's folder."""
        values, data = self.values_for(kind), self._settings.data
        if values.get("data.pack") and data:  # spelt as in the ids of stored folders
            is_left_to_find = data.pack is True and not (data.messages or data.prompt)
            values |= {"data.pack": True} | ({"data.pack_conversations": True} if is_left_to_find else {})
        return digest_of(values)
