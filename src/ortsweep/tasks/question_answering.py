"""Finding the answer to a question within a text, as in SQuAD."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.data.convert import Conversion
from ortsweep.data.readers.conversations.records import Record
from ortsweep.data.readers.question_source import read_questions
from ortsweep.data.readers.question_windows import Window, Windowing, places_in
from ortsweep.data.readers.questions import USUAL_CONTEXTS, USUAL_QUESTIONS, Question, asked_in, question_records
from ortsweep.data.readers.rows import Lacking, choose_column, files_to_predict_on, identifiers_in, in_groups
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.data.readers.tokenized import require_room_for_text
from ortsweep.data.readers.unlabelled import NewSamples
from ortsweep.data.shards.reader import Shards
from ortsweep.data.tokenizer import load_stored_tokenizer, require_offsets
from ortsweep.tasks.answer_spans import Choice, SpanAnswers, best_of, choices_in
from ortsweep.tasks.task import Answers, Columns, Description, Prediction, Predictions, TextTask

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_COLUMNS = ("answer", "start", "end", "score")
_WINDOWS_AT_ONCE = 8


class QuestionAnswering(TextTask):
    """The model scores each token of a window as the answer's start, and as its end."""

    auto_class, auto_mapping = "AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING"
    peft_type = None  # with QUESTION_ANS, PEFT would keep `token_type_ids` from the model
    has_own_head = True

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        data = conversion.data
        require_offsets(tokenizer, conversion.tokenizer)
        require_room_for_text(data, tokenizer, sides=2)
        windowing = Windowing(tokenizer, data.context, data.stride)
        return read_questions(conversion.files, data, conversion.workers, windowing)

    def configure(self, config: Any, description: Description) -> None:
        config.num_labels = 2  # the body may come from a classifier with more

    def output(self, result: Any, inputs: Mapping[str, "Tensor"]) -> Any:
        import torch

        apart = {name: result[name] for name in ("start_logits", "end_logits")}
        return {"logits": torch.stack(list(apart.values()), 2)} | apart

    def answers(self, description: Description, shards: Shards) -> Answers:
        return SpanAnswers(description, shards)

    def predict(self, prediction: Prediction) -> Predictions:
        prediction.refuse_generating()
        description, passed_on, skipped = prediction.description, None, list[str]()
        windowing = Windowing(load_stored_tokenizer(prediction.folder), description["context"], description["stride"])
        for path in files_to_predict_on(prediction.source):
            columns: list[str] = []
            records = question_records(path, description["format"], description["columns"], prediction.sheet)
            for group in in_groups(records):
                columns = columns or [
                    choose_column(group[0], (), [learnt, *usual], "data.text")
                    for learnt, usual in zip(description["columns"], (USUAL_QUESTIONS, USUAL_CONTEXTS), strict=True)
                ]
                questions = [_if_complete(record, columns) for record in group]
                windows = windowing.windows(filter(None, questions))
                of_each = [next(windows) if question else [] for question in questions]
                skipped += [record.place for record, own in zip(group, of_each, strict=True) if not own]
                rows = [_answer_in(own, windowing, prediction) for own in of_each if own]
                cells: Columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=False))
                passed_on = list(identifiers := identifiers_in(group, passed_on))
                yield NewSamples({}, np.array(list(map(bool, of_each))), identifiers=identifiers), cells, passed_on
        if skipped:
            logger.warning(
                "%d rows get no prediction: they lack a question or a context, or their question leaves no room in "
                "%d tokens. The first is %s.",
                *(len(skipped), description["context"], skipped[0]),
            )


def _if_complete(record: Record, columns: list[str]) -> Question | None:
    try:
        return asked_in(record, columns)
    except Lacking:
        return None


def _answer_in(windows: list[Window], windowing: Windowing, prediction: Prediction) -> tuple[Any, ...]:
    """The cells of a question. Its score is the probability of the start times that of the end, in their window."""
    parts, totals = [], []
    for group in in_groups(windows, _WINDOWS_AT_ONCE):
        batch = windowing.batch(group, None if prediction.takes_any_length else windowing.context)
        logits = np.where(batch[ATTENTION_MASK][..., np.newaxis], prediction.scores(batch), -np.inf)
        parts.append(choices_in(logits, places_in(group, logits.shape[1]), prediction.description))
        totals += np.logaddexp.reduce(logits, axis=1).sum(1).tolist()
    window, span = best_of(choices := np.concatenate(parts), prediction.description)
    choice = Choice(*choices[window])
    if span is None:
        return "", "", "", float(np.exp(choice.null_score - totals[window]))
    spaced = windows[0].question.context[span]  # a token may begin with the space before its word
    start = span.start + spaced.index(text := spaced.strip())
    return text, start, start + len(text), float(np.exp(choice.score - totals[window]))


TASK = QuestionAnswering()
