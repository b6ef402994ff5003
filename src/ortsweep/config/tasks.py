"""What the config must know of each task. The task itself is the module of the same name in `tasks/`.

This much stands apart because the Snakefile checks configs, and must not import what a task needs for its work.
"""

import math
from dataclasses import dataclass

from ortsweep.config.data import ARRAYS, TABLES
from ortsweep.config.losses import USUAL_LOSS

_TOKENIZED = tuple(each for each in ARRAYS if each != "idx")
_OF_TEMPLATES = ("data.chat_template", "data.chat_template_args")
_OF_LABELLED_TABLES = ("data.categorical", "data.decimal", "data.standardize_labels", *_OF_TEMPLATES)


@dataclass(frozen=True)
class TaskRules:
    """The settings that go with a task."""

    name: str
    spellings: tuple[str, ...]  # other names. A hyphen or a space may stand for each underscore
    formats: tuple[str, ...]  # of the files that it learns from
    wanted_data: str  # the same in words, to follow "Give"
    reads_text: bool = True  # through a tokenizer
    reads_documents: bool = False  # texts without labels, which can be packed
    reads_conversations: bool = False
    predicts_next_token: bool = False  # then labels that repeat the tokens are shifted
    most_texts: float = 1  # columns in `data.text`
    # The keys outside `data` on which its shards depend. Without any, it shares them with factories and ONNX files.
    shards_depend_on: tuple[str, ...] = ("model.task",)
    idle_keys: tuple[str, ...] = ()  # that have no effect under it
    own_keys: tuple[str, ...] = ()  # that have none under any other
    figures: tuple[str, ...] = ()  # the metrics that it has beside those of its loss. More is better
    has_windows: bool = False  # in which it reads a table's long texts, `data.stride` apart
    usual_loss: str = USUAL_LOSS
    usual_context: int | None = None  # the most that `data.context: auto` gives, if it cuts long texts into windows
    text_files_are: str = "text"  # the format of a file that ends in .txt


_ALL = (
    TaskRules(
        "causal_lm",
        spellings=("causallm", "clm", "causal_language_modeling", "text_generation"),
        formats=(*TABLES, *_TOKENIZED, "text"),
        wanted_data="text files, or a table with a column of texts or conversations",
        reads_documents=True,
        reads_conversations=True,
        predicts_next_token=True,
        shards_depend_on=(),
    ),
    TaskRules(
        "sequence_classification",
        spellings=("seq_cls", "text_classification", "classification"),
        formats=(*TABLES, *_TOKENIZED),
        wanted_data="a CSV file with a column of text and one of labels",
        reads_conversations=True,
        most_texts=2,
        shards_depend_on=(),
    ),
    TaskRules(
        "masked_lm",
        spellings=("maskedlm", "mlm", "masked_language_modeling", "fill_mask"),
        formats=(*TABLES, "text"),
        wanted_data="text files, or a table with a column of texts",
        reads_documents=True,
        idle_keys=("data.separate_documents", *_OF_TEMPLATES, "class_weights"),
    ),
    TaskRules(
        "token_classification",
        spellings=("token_cls", "ner", "tagging"),
        formats=("jsonl", "parquet", "conll"),
        wanted_data="lists of words and tags in JSON Lines or Parquet, or a CoNLL file with `data.format: conll`",
        idle_keys=_OF_LABELLED_TABLES,
        own_keys=("data.tag_names",),
        figures=("entity_f1",),
        text_files_are="conll",
    ),
    TaskRules(
        "seq2seq_lm",
        spellings=("seq2seq", "seq_2_seq_lm", "text2text_generation", "translation", "summarization"),
        formats=TABLES,
        wanted_data="a table with a column of source texts and one of target texts",
        idle_keys=_OF_LABELLED_TABLES,
        own_keys=("data.target_context",),
        figures=("exact_match",),
    ),
    TaskRules(
        "question_answering",
        spellings=("question_ans", "qa", "extractive_qa", "extractive_question_answering"),
        formats=TABLES,
        wanted_data="a table with the columns question, context and answers, or SQuAD's JSON",
        most_texts=2,
        idle_keys=_OF_LABELLED_TABLES,
        figures=("exact_match", "answer_f1"),
        has_windows=True,
        usual_loss="span",
        usual_context=384,
    ),
    TaskRules(
        "embedding",
        spellings=("embeddings", "sentence_similarity", "feature_extraction"),
        formats=TABLES,
        wanted_data="a table with a column of anchors and one of positives, and any columns of negatives",
        most_texts=math.inf,
        idle_keys=(*_OF_LABELLED_TABLES, "data.label"),
        usual_loss="contrastive",
    ),
    TaskRules(
        "image_classification",
        spellings=(),
        formats=("images", "parquet"),
        wanted_data="a folder with a folder of images for each class, or a Parquet file with images and labels",
        reads_text=False,
        shards_depend_on=("model.task", "model.huggingface", "model.fresh_weights"),
        idle_keys=("data.standardize", "data.tokenizer"),
    ),
)
TASKS = {each.name: each for each in _ALL}
TASKS_OF_FIGURE = {name: [x.name for x in _ALL if name in x.figures] for each in _ALL for name in each.figures}
SPELLINGS = {
    spelling.replace("_", separator): each.name
    for each in _ALL
    for spelling in (each.name, *each.spellings)
    for separator in "_- "
}
