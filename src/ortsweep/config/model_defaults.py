"""What a Hugging Face model gets for the keys that are left out: the values that are usual in fine-tuning.

They are filled in as if the user had written them. The fields keep TrainingRunner's defaults, against which names are
hashed, so a config that spells a value out has the same name whichever default it would have got.
"""

from typing import Any

from ortsweep.config.data import AUTO, OF_TEXT, format_for
from ortsweep.config.settings import Settings

_RATE, _RATE_UNDER_LORA = 2e-5, 2e-4
_GLOBAL_BATCH_SIZE = 8
_OF_PRECISION = ("use_mixed_precision", "use_bfloat16", "allow_tf32")


def defaults_for(given: Settings, gpus_have_bfloat16: bool) -> dict[str, Any]:
    """Returns values by dotted key. Where several keys say one thing, any of them keeps the default out."""
    if not given.model.huggingface:
        return {}
    chosen: dict[str, Any] = {}
    if "training_optimizer_name" not in given.model_fields_set:
        chosen["training_optimizer_name"] = "Adam"
    if "initial_lr" not in given.lr_params.model_fields_set and given.sharding.learning_rate is None:
        chosen["lr_params.initial_lr"] = _RATE_UNDER_LORA if given.lora else _RATE
    if not (given.global_batch_size or given.batch_size):
        chosen["global_batch_size"] = _GLOBAL_BATCH_SIZE
    if not (given.num_epochs or given.num_updates or given.num_train_steps):
        chosen["num_epochs"] = 1
    data, task = given.data, given.model.task_rules
    if data and task and task.reads_text and "context" not in data.model_fields_set and format_for(data) in OF_TEXT:
        chosen["data.context"] = AUTO
    if gpus_have_bfloat16 and given.device != "cpu" and given.model_fields_set.isdisjoint(_OF_PRECISION):
        chosen |= {"use_mixed_precision": True, "use_bfloat16": True}
    return chosen
