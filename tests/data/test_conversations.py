import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import transformers

from ortsweep.errors import UserError
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.convert import convert
from ortsweep.store import products
from ortsweep.store.description import read_description
from ortsweep.sweep.trial import Trial
from support.chats import (
    CHATS,
    FAMILIES,
    chat_config,
    save_chat_tokenizer,
    template_of,
    turns,
    write_chats,
    write_rows,
)
from support.converted_chats import answers_in, converted, samples_of, save_empty_model
from support.pretrained import everything_in
from support.project import trial_of

TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
WITH_TOOLS = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "user", "content": "<tool_response>5</tool_response>"},
    {"role": "assistant", "content": "It is 5."},
]


@pytest.fixture(autouse=True)
def tokenizer(workdir):
    save_empty_model()
    return save_chat_tokenizer("chatty", template_of("chatml"))


def by_transformers(tokenizer, chat, family, **options):
    template = template_of(family, with_markers=True)
    found = tokenizer.apply_chat_template(chat, chat_template=template, return_assistant_tokens_mask=True, **options)
    tokens = found["input_ids"]
    return tokens, [
        token if is_counted else -100 for token, is_counted in zip(tokens, found["assistant_masks"], strict=True)
    ]


@pytest.mark.parametrize("with_markers", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_counted_tokens_are_those_that_transformers_finds_by_generation_markers(family, with_markers, tokenizer):
    write_chats()
    trial = converted(chat_template=template_of(family, with_markers), context=200)
    assert samples_of(trial) == [by_transformers(tokenizer, chat, family) for chat in CHATS]


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_tool_calls_count_and_their_results_do_not(family, tokenizer):
    as_openai = json.loads(json.dumps(WITH_TOOLS))
    as_openai[1] |= {"content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]}
    as_sharegpt = [{"from": x["role"], "value": x["content"]} for x in WITH_TOOLS]
    as_sharegpt[1] = as_sharegpt[3] = {"from": "function_call", "value": json.dumps(CALL["function"])}
    as_sharegpt[2]["from"] = "observation"
    rows = [{"messages": WITH_TOOLS, "tools": TOOLS}, {"messages": as_openai, "tools": TOOLS}]
    write_rows([*rows, {"conversations": as_sharegpt, "tools": json.dumps(TOOLS)}])
    trial = converted(chat_template=template_of(family), context=400)
    assert samples_of(trial) == [by_transformers(tokenizer, WITH_TOOLS, family, tools=TOOLS)] * 3


def test_the_end_token_counts_where_it_is_the_padding_too(tokenizer):
    write_chats(CHATS[:1])
    trial = converted(chat_template=template_of("mistral"))
    assert everything_in(trial.inputs.data.train)["input_ids"][0, -1] == tokenizer.eos_token_id
    assert answers_in(trial, tokenizer) == [" Paris.</s>"]


def test_markers_decide_but_get_the_end_token_that_they_leave_out(tokenizer):
    write_chats([turns("a", "b", "c", "d")])
    only_last = (
        "{% for m in messages %}{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    )
    assert answers_in(converted(chat_template=only_last), tokenizer) == ["d</s>"]


def test_a_template_without_an_end_token_gets_a_warning(tokenizer, caplog):
    write_chats([turns("a", "b", "c", "d")])
    trial = converted(chat_template=template_of("chatml").replace("<|im_", "<|other_"), context=200)
    assert answers_in(trial, tokenizer) == ["b<|other_end|>d<|other_end|>"]
    assert "ends an answer with '<|other_end|>', which is no special token" in caplog.text


def test_where_the_next_header_ends_a_turn_the_last_answer_gets_one_too(tokenizer):
    write_chats([turns("a", "b", "c", "d"), WITH_TOOLS[:3]])
    like_glm = (
        "{% for m in messages %}<|{{ m.role | replace('tool', 'system') }}|>{{ m.content }}"
        "{% for x in m.tool_calls %}<tool_call>{{ x.function.name }}({{ x.function.arguments.values() | join }})"
        "</tool_call>{% endfor %}{% endfor %}{{ '<|assistant|><think>' if add_generation_prompt }}"
    )
    expected = ["b<|user|>d<|user|>", "<tool_call>add(2)</tool_call><|system|>"]
    assert answers_in(converted(chat_template=like_glm), tokenizer) == expected


def test_a_greeting_counts_and_a_turn_of_weight_zero_does_not(tokenizer):
    chat = [{"role": "assistant", "content": "Hi"}, *turns("a", "b", "c", "d")]
    chat[2]["weight"] = 0
    write_chats([chat])
    assert answers_in(converted(), tokenizer) == ["Hi<|im_end|>d<|im_end|>"]


def _sharegpt(chat):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names.get(x["role"], x["role"]), "value": x["content"]} for x in chat]


def _in_parts(chat):
    cut = ((x, x["content"][:2], x["content"][2:]) for x in chat)
    return [x | {"content": [{"type": "text", "text": text} for text in texts]} for x, *texts in cut]


def _parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "chats.parquet")
    return "chats.parquet"


def _saved(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def _csv(rows):
    with Path("chats.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)
    return "chats.csv"


ROWS = [{"id": number, "messages": chat} for number, chat in enumerate(CHATS)]
SPELLINGS = {
    "sharegpt": lambda: write_rows({"conversations": _sharegpt(chat)} for chat in CHATS),
    "parts": lambda: write_chats(map(_in_parts, CHATS)),
    "array": lambda: _saved("chats.json", json.dumps(ROWS, indent=2)),
    "windows": lambda: _saved(
        "chats.jsonl", "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in ROWS), "utf-16"
    ),
    "capitals": lambda: write_rows({"Messages": [{k.title(): v for k, v in x.items()} for x in c]} for c in CHATS),
    "system column": lambda: write_rows(
        {"system": "Be brief.", "messages": chat[1:]} if chat[0]["role"] == "system" else {"messages": chat}
        for chat in CHATS
    ),
    "parquet": lambda: _parquet(ROWS),
    "parquet of lists": lambda: _parquet([{"messages": {k: [x[k] for x in c] for k in c[0]}} for c in CHATS]),
    "json in csv": lambda: _csv([["id", "messages"], *([1, json.dumps(chat)] for chat in CHATS)]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_conversations_however_they_were_saved(spelling, tokenizer):
    trial = converted(train=SPELLINGS[spelling]())
    assert samples_of(trial) == [by_transformers(tokenizer, chat, "chatml") for chat in CHATS]


def test_only_the_completion_counts(tokenizer):
    chat = turns("a", "b", "c", "d")
    write_rows([{"prompt": chat[:3], "completion": chat[3:]}, {"prompt": "Six times 7?", "completion": 42}])
    assert answers_in(converted(), tokenizer) == ["d<|im_end|>", "42<|im_end|>"]
    expected = [by_transformers(tokenizer, turns("a, b", "c\nd"), "chatml")]
    assert samples_of(converted(train=_csv([["Prompt", " Completion"], [" a, b", " c\nd"]]))) == expected
    assert samples_of(converted(train=_csv([["q", "a"], ["a, b", "c\nd"]]), prompt="q", completion="a")) == expected


def test_without_a_template_the_completion_follows_the_prompt_directly(tokenizer):
    write_rows([{"prompt": "Say", "completion": " yes"}])
    asked = samples_of(converted(chat_template="plain"))
    Path("chatty/chat_template.jinja").unlink()
    assert samples_of(trial := converted()) == asked
    assert asked[0][0] == [*tokenizer("Say yes")["input_ids"], tokenizer.eos_token_id]
    assert answers_in(trial, tokenizer) == [" yes</s>"]
    assert samples_of(converted(train=_csv([["prompt", "completion"], ["Say", " yes"]]))) == asked
    write_chats()
    with pytest.raises(UserError, match="has no chat template for the conversations in"):
        converted()


def test_a_template_file_reaches_the_stored_tokenizer_and_an_edit_converts_again():
    write_chats()
    Path("my.jinja").write_text(template_of("gemma"), encoding="utf-8-sig")
    trial = converted(chat_template="my.jinja")
    stored = transformers.AutoTokenizer.from_pretrained(trial.inputs.data.converted / "tokenizer")
    assert stored.chat_template == template_of("gemma")
    assert products.shards(trial).fault() is None
    Path("my.jinja").write_text(template_of("phi3"))
    assert products.shards(trial).fault() == "the chat template in my.jinja changed"

    trial = converted()
    Path("chatty/chat_template.jinja").write_text(template_of("phi3"))
    assert products.shards(trial).fault() == "the tokenizer chatty changed"


def test_truncated_conversations_and_those_left_without_an_answer_are_counted(tokenizer, caplog):
    chats = [turns("a", "yes"), turns("a", "yes " * 40), turns("Say " * 40, "yes"), turns("a")]
    write_chats(chats)
    trial = converted(context=40)
    expected = [by_transformers(tokenizer, chat, "chatml", truncation=True, max_length=40) for chat in chats[:2]]
    assert samples_of(trial) == expected
    counts = read_description(trial.inputs.data.converted)["rows"]
    assert counts == {"train": {"read": 4, "truncated": 2, "without_answer": 2}}
    assert "2 of the 4 training conversations in chats.jsonl were truncated to `data.context: 40`" in caplog.text
    assert "2 of the 4 training conversations in chats.jsonl have no answer within" in caplog.text


@pytest.mark.parametrize("named", [{}, {"messages": "messages"}])
def test_packing_keeps_conversations_whole_and_holds_out_the_same(named, tokenizer):
    write_chats([turns("Say " * (number % 7 + 1), str(number)) for number in range(40)])
    alone = converted(test_fraction=0.25, **named)
    apart = {part: samples_of(alone, part) for part in ("train", "test")}
    assert samples_of(Trial.from_config(alone.config)) == apart["train"]  # as a job reads the frozen config
    packed = converted(test_fraction=0.25, pack=True, separate_documents=True, **named)
    for part, expected in apart.items():
        samples, pieces = samples_of(packed, part), []
        positions = everything_in(packed.inputs.data.converted / part)["position_ids"]
        for (tokens, labels), places in zip(samples, positions.tolist(), strict=True):
            starts = [place for place in range(len(tokens)) if places[place] == 0]
            for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
                assert places[start:end] == list(range(end - start))
                pieces.append((tokens[start:end], labels[start:end]))
        assert sorted(pieces) == sorted(expected)
        assert len(samples) <= 0.6 * len(expected)


@pytest.mark.parametrize(
    ("given", "frozen", "absent"),
    [
        ({}, {"pack": True}, ("messages", "prompt", "completion", "chat_template", "chat_template_args")),
        ({}, {"pack": True, "pack_conversations": False}, ()),
        ({"pack": True}, {"pack_conversations": True}, ()),
        ({"pack": True, "messages": "messages"}, {"pack_conversations": False}, ()),
        ({"pack": True}, {}, ()),
        ({}, {}, ()),
    ],
    ids=["first release", "second", "second, packed", "second, packed and named", "today, packed", "today"],
)
def test_a_frozen_config_keeps_its_name_folders_and_packing(given, frozen, absent):
    trial = trial_of(base=chat_config(train=write_rows([{"text": "a"}]), **given))
    config = trial.config | {"data": {key: x for key, x in trial.config["data"].items() if key not in absent} | frozen}
    Path("config.yaml").write_text(json.dumps(config))
    for read in [Trial.load("config.yaml"), *([] if absent else [trial_of(base=config)])]:
        assert (read.name, read.inputs, read.settings.data) == (trial.name, trial.inputs, trial.settings.data)


def test_packing_is_never_ignored_for_a_factory():
    data = {"train": _csv([["prompt", "completion"], ["a", "b"]]), "tokenizer": "chatty", "pack": True}
    convert(trial := trial_of({"model": {}, "model.factory": "ortsweep.models.gpt:gpt"}, chat_config(**data)))
    with pytest.raises(UserError, match="To pack the conversations in a CSV file, name their column"):
        build_artifacts(trial)


def test_a_column_is_left_out_only_if_the_others_are_named(tokenizer):
    write_rows([{"id": 1, "prompt": "b", "completion": "c"}, {"context": "a", "prompt": "b", "completion": "c"}])
    with pytest.raises(UserError, match=r"line 2: these columns would be left out: context\. .* `data.prompt: prompt`"):
        converted()
    assert samples_of(converted(prompt="prompt")) == [by_transformers(tokenizer, turns("b", "c"), "chatml")] * 2


def test_conversations_beside_texts_get_a_warning(caplog):
    write_rows([{"text": "Say yes. " * 4, "messages": CHATS[0]}])
    assert "conversations" not in read_description(converted(context=4).inputs.data.converted)
    assert "To learn from those instead, set `data.messages`" in caplog.text


def test_rows_that_lack_a_value_can_be_dropped(tokenizer, caplog):
    write_rows([{"messages": None}, {"messages": []}, {"messages": turns("a", None)}, {"messages": CHATS[0]}])
    assert answers_in(converted(missing="drop"), tokenizer) == ["Paris.<|im_end|>"]
    assert "dropping 3 of 4 rows" in caplog.text


IMAGE = [{"type": "image_url", "image_url": "cat.png"}]


@pytest.mark.parametrize(
    ("second", "settings", "expected"),
    [
        ('{"messages": [', {}, "chats.jsonl, line 2: Expecting value"),
        ({"id": 3}, {}, "line 2 has no value for 'messages' or"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, {}, "Did you mean 'assistant'?"),
        ({"messages": ["a", "b"]}, {}, "line 2, column 'messages', message 1 names no role"),
        ({"messages": "[{'role': 'user'}]"}, {}, "is not JSON"),
        ({"messages": turns(IMAGE, "a")}, {}, "a part of the type 'image_url'"),
        ({"messages": turns("\ud83d", "a")}, {}, "half of a character"),
        ({"prompt": "a", "completion": " "}, {}, "line 2, column 'completion': the value is missing"),
        ({"messages": WITH_TOOLS}, {}, "line 2: the chat template leaves out the tool call in message 2"),
        ({"messages": turns("a") * 2}, {"chat_template": template_of("gemma")}, "line 2: .* Roles must alternate"),
        ({"messages": CHATS[0]}, {"chat_template": "{% for %}"}, "the chat template fails in its line 1"),
        ({"messages": CHATS[0]}, {"chat_template": "{{ messages[0].content }}"}, "does not write the assistant's"),
        ({"messages": CHATS[0]}, {"context": 8}, "None of the 2 training conversations .* Raise it"),
        ({"messages": CHATS[0]}, {"messages": "chat"}, "no value for 'chat'. Its columns are messages"),
        ({"messages": CHATS[0]}, {"stride": 8}, "no effect on conversations"),
        ({"messages": CHATS[0]}, {"separate_documents": True}, "no effect on conversations without `data.pack: true`"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_shards(second, settings, expected):
    lines = [json.dumps({"messages": CHATS[0]}), second if isinstance(second, str) else json.dumps(second)]
    Path("chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(UserError, match=expected):
        converted(**settings)
    assert list(Path().rglob("*.pb")) == []


def test_a_template_for_texts_is_refused():
    write_rows([{"text": "Say yes."}])
    with pytest.raises(UserError, match=r"`data\.chat_template` has no effect"):
        converted(chat_template="plain")
