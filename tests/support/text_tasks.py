"""The examples of the tasks on text, with tiny models whose tokenizer cuts most words into several tokens."""

import re
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ortsweep.config import keys
from ortsweep.config.parse import read_yaml
from ortsweep.tasks import task_named
from support.pretrained import NO_DROPOUT
from support.workflow import ROOT

PAD, UNKNOWN, START, END, MASK = range(5)
_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_TRIPS = (ROOT / "config/examples/trips.conll").read_text()
_PIECES = {word[:4] for word in re.findall(r"\w+", _TRIPS)} | {*string.printable.strip()}
_PIECES |= {f"##{each}" for each in string.ascii_letters + string.digits}
# Enough of them for the output layer to be split over ranks, and evaluated in chunks.
TOKENS = [*_SPECIAL.values(), *sorted(_PIECES), *(f"unused{number}" for number in range(2000))]

_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
_BERT |= NO_DROPOUT["bert"] | {"initializer_range": 0.1}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_T5 |= {"decoder_start_token_id": PAD, "eos_token_id": END}


def save_tiny_model(task):
    backend = Tokenizer(models.WordPiece({token: number for number, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    frame = "$A [SEP]" if task == "seq2seq_lm" else "[CLS] $A [SEP]"
    around = [("[CLS]", START), ("[SEP]", END)]
    backend.post_processor = processors.TemplateProcessing(frame, f"{frame} $B:1 [SEP]:1", around)
    kind, settings, options = *(("t5", _T5) if task == "seq2seq_lm" else ("bert", _BERT)), _SPECIAL
    if task == "question_answering":
        settings = settings | {"num_hidden_layers": 2}
        options = options | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained("tiny")
    torch.manual_seed(0)
    head = transformers.AutoModel if task_named(task).has_own_head else class_of(task)
    head.from_config(transformers.AutoConfig.for_model(kind, vocab_size=len(TOKENS), **settings)).save_pretrained(
        "tiny"
    )


def class_of(task):
    return getattr(transformers, task_named(task).auto_class)


def tiny_example(task):
    """The task's example config, for 20 updates of the tiny model in the working directory."""
    save_tiny_model(task)
    config = read_yaml(ROOT / f"config/examples/{task}.yaml")
    changes = {"model.huggingface": "tiny", "model.args": {}, "model.fresh_weights": False, "output_dir": "results"}
    changes |= {"num_epochs": None, "num_updates": 20, "batch_size": 4, "shuffle_data": False, "lr_params": {}}
    changes |= {"training_optimizer_name": "Adam", "data.train": str(ROOT / config["data"]["train"])}
    changes |= {"data.context": 16, "data.target_context": 8} if task == "seq2seq_lm" else {"data.context": 32}
    if task == "masked_lm":
        Path("trips.txt").write_text(re.sub(r" \S+\n", " ", _TRIPS))
        changes |= {"data.train": "trips.txt", "data.sha256": None, "data.context": 24}
    return keys.overridden(config, changes) | {"lr_params": {"initial_lr": 0.01}}
