"""Where the files of a Hugging Face model or tokenizer are: in the user's folder, or where they are downloaded to."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ortsweep.config.identity import digest_of
from ortsweep.config.settings import Settings
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.files import read_once

Kind = Literal["model", "config", "tokenizer", "processor"]  # a config is a model without its weights

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
# Every name under which one of transformers' tokenizers looks for a file. A test compares them with its source.
_VOCABULARY = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "vocab-*.json", "*_vocab.json"),
    *("*.model", "tokenizer.model.*", "*.spm", "*.tokenizer", "tekken.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
]
TOKENIZER_FILES = [*_VOCABULARY, "chat_template.jinja", "additional_chat_templates/*.jinja"]
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]  # of images
_CONFIGS = [CONFIG, "config.*.json"]  # it may name others, for later versions of transformers
ADAPTER_CONFIG = "adapter_config.json"  # transformers loads an adapter too, if it lies beside the weights
_ADAPTER = [ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"]
# What sentence-transformers adds to a model.
MODULES, POOLING = "modules.json", f"[0-9]_Pooling/{CONFIG}"
OF_TEXTS, OF_PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
SENTENCE_FILES = [MODULES, POOLING, OF_TEXTS, OF_PROMPTS]
# All but the weights. A model's own tokenizer goes with the result if the data came tokenized.
FILES: dict[Kind, list[str]] = {
    "model": [*_CONFIGS, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES, *SENTENCE_FILES, *_ADAPTER],
    "config": [*_CONFIGS, *TOKENIZER_FILES, *PROCESSOR_FILES, *SENTENCE_FILES],
    "tokenizer": [*_CONFIGS, *TOKENIZER_FILES, OF_TEXTS, OF_PROMPTS],
    "processor": [*_CONFIGS, *PROCESSOR_FILES],
}
_INDEX = ".index.json"
_WEIGHTS = [name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", _INDEX)]
# Weights in any form. A folder whose weights cannot be read must not pass for one that has none.
_ANY_WEIGHTS = ["*.safetensors*", "*model*.bin*", "*.pt", "*.pth", "*.ckpt*", "*.h5", "*.msgpack", "*.gguf", "*.onnx"]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model or tokenizer, by its name on the Hub or its folder."""

    kind: Kind
    name: str
    output_dir: Path
    key: str = "model.huggingface"  # that names a model

    def __str__(self) -> str:
        return f"The tokenizer '{self.name}'" if self.kind == "tokenizer" else show(self.key, self.name)

    @property
    def is_local(self) -> bool:
        return Path(self.name).exists() or not _HUB_NAME.fullmatch(self.name)

    @property
    def folder(self) -> Path:
        if self.is_local:
            return Path(self.name)
        return self.output_dir / "pretrained" / digest_of({self.kind: self.name})

    def seen_from(self, results: Path) -> Path:
        """Returns the way from a folder of results to its own. It is relative unless the config's is absolute."""
        if self.is_local and self.folder.is_absolute():
            return self.folder.resolve()
        return Path(os.path.relpath(self.folder.resolve(), results.resolve()))

    @property
    def has_adapter(self) -> bool:
        """Whether a PEFT adapter lies in the model's folder."""
        return self.kind == "model" and (self.folder / ADAPTER_CONFIG).is_file()

    def inputs(self) -> list[Path]:
        """Returns the files that a rule which loads it depends on."""
        if not self.is_local:
            return [self.folder]
        if not self.folder.is_dir():
            raise UserError(f"{self} is not a folder. Correct it; relative paths start at {Path.cwd()}.")
        return self.files_in(self.folder)

    def files_in(self, folder: Path) -> list[Path]:
        """Returns the files there that transformers reads. Raises UserError if one that it needs is missing."""
        config = files_matching(folder, [CONFIG])
        if self.kind == "model":
            needed = weight_files(folder)
        else:
            needed = files_matching(folder, _VOCABULARY) if self.kind == "tokenizer" else config
        if not needed or not (config or self.kind == "tokenizer"):
            raise self.incomplete()
        if missing := [path.name for path in needed if not path.is_file()]:
            raise UserError(f"{self} lacks {list_some(missing, 3)}, which its index of weights names. Copy it whole.")
        others = files_matching(folder, FILES[self.kind])
        return list(dict.fromkeys(config + needed + others))

    def incomplete(self) -> UserError:
        if self.has_adapter:
            return UserError(f"{self} holds a PEFT adapter, and no whole model. Name a folder in which it is merged.")
        if self.kind == "tokenizer":
            return UserError(f"{self} has no vocabulary. Set `data.tokenizer` to a name or folder that has one.")
        return UserError(
            f"{self} lacks {CONFIG} or its weights (model.safetensors or pytorch_model.bin). "
            "Name a model that transformers' `save_pretrained` wrote."
        )


def files_matching(folder: Path, patterns: list[str]) -> list[Path]:
    """Returns the files in `folder` that match any of the globs, sorted."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def has_vocabulary(folder: Path) -> bool:
    """Whether a tokenizer's files lie there."""
    return bool(files_matching(folder, _VOCABULARY))


def names_of_weights(folder: Path) -> list[str]:
    """Returns the files in which transformers looks for the weights or their index. It takes the first that exists."""
    own = read_once(_named_weights, folder / CONFIG) if (folder / CONFIG).is_file() else []
    return own or _WEIGHTS


def weight_files(folder: Path) -> list[Path]:
    """Returns that file and the shards that it names, which need not exist. Returns none if there is no such file."""
    first = next(filter(Path.is_file, (folder / name for name in names_of_weights(folder))), None)
    shards = read_once(_named_weights, first) if first and first.name.endswith(_INDEX) else []
    return sorted({first, *(folder / name for name in shards)}) if first else []


def _named_weights(file: Path) -> list[str]:
    """Of a config or an index. transformers refuses a damaged one, and a name that leads out of the folder."""
    with suppress(ValueError, LookupError, AttributeError, TypeError):
        content = json.loads(file.read_bytes())
        names = [content["transformers_weights"]] if file.name == CONFIG else set(content["weight_map"].values())
        return [name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts]
    return []


def pretrained_model(settings: Settings) -> Pretrained | None:
    """Returns the Hugging Face model that the settings name, if any. A folder may hold its config alone."""
    if not (name := settings.model.huggingface):
        return None
    folder = Path(name)
    lacks_weights = (folder / CONFIG).is_file() and not (weight_files(folder) or files_matching(folder, _ANY_WEIGHTS))
    kind: Kind = "config" if settings.model.fresh_weights or lacks_weights else "model"
    return Pretrained(kind, name, Path(settings.output_dir))


def pretrained_teacher(settings: Settings) -> Pretrained | None:
    """Returns the Hugging Face model that the trial learns from, if any."""
    name = settings.teacher
    return Pretrained("model", name, Path(settings.output_dir), "loss_args.teacher") if name else None


def pretrained_tokenizer(settings: Settings) -> Pretrained | None:
    """Returns the Hugging Face tokenizer that the data is converted with, if any."""
    name = settings.data and settings.data.tokenizer
    return Pretrained("tokenizer", name, Path(settings.output_dir)) if name else None


def pretrained_limits(settings: Settings) -> Pretrained | None:
    """Returns the files whose config bounds an automatic context. The model's own tokenizer comes with that config."""
    if not (settings.data and settings.data.has_automatic_context):
        return None
    name = str(settings.model.huggingface)
    return Pretrained("tokenizer" if name == settings.data.tokenizer else "config", name, Path(settings.output_dir))


def pretrained_preprocessing(settings: Settings) -> list[Pretrained]:
    """Returns all that the data is converted with: those two, or else an image processor."""
    if settings.data and (task := settings.model.task_rules) and not task.reads_text:
        return [Pretrained("processor", str(settings.model.huggingface), Path(settings.output_dir))]
    return list(dict.fromkeys(filter(None, [pretrained_tokenizer(settings), pretrained_limits(settings)])))


def pretrained_of(settings: Settings) -> list[Pretrained]:
    """Returns the Hugging Face models and the tokenizer or processor that the settings need."""
    needed = [pretrained_model(settings), *pretrained_preprocessing(settings), pretrained_teacher(settings)]
    return list(dict.fromkeys(filter(None, needed)))
