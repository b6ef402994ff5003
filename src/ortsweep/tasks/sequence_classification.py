"""Giving a text, or a pair of texts, a class, several labels or a number."""

from typing import Any

from ortsweep.data.model_config import set_setting, setting_of
from ortsweep.errors import UserError
from ortsweep.tasks.task import Description, Task


class SequenceClassification(Task):
    """Factories and ONNX files learn from the same samples, and predict in the same way."""

    auto_class, auto_mapping = "AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    peft_type = "SEQ_CLS"
    classifies = True

    def configure(self, config: Any, description: Description) -> None:
        if "packed" in description:
            raise UserError("The data holds conversations and no labels. Set `model.task: causal_lm`, or `data.label`.")
        # A classifier on a causal model finds a text's end by the padding token.
        candidates = [setting_of(config, "pad_token_id"), description.get("pad_token_id")]
        candidates.append(setting_of(config, "eos_token_id"))
        set_setting(config, "pad_token_id", next((token for token in candidates if isinstance(token, int)), None))
        if config.pad_token_id is None:
            raise UserError(
                "The model has no padding token. Set `model.args.pad_token_id` to a token that ends no text."
            )


TASK = SequenceClassification()
