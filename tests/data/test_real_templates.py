"""The counted tokens under real templates, against the twins with generation markers that trl has for them."""

import itertools
import re

import pytest

from ortsweep.data.readers.conversations.calendar import on_day
from ortsweep.data.readers.conversations.messages import Columns, conversation_in
from ortsweep.data.readers.conversations.records import Record
from ortsweep.data.readers.conversations.rendering import Renderer
from ortsweep.data.readers.conversations.template import ChatTemplate
from ortsweep.data.readers.flags import UNCOUNTED
from ortsweep.errors import UserError
from ortsweep.store.template_days import USUAL_DAY
from support.real_templates import WITH_TWINS, call_of, real_template, result_of, seeded_chat, tokenizer_for

SHAPES = [
    {"exchanges": 1},
    {"exchanges": 6},
    {"exchanges": 2, "system": True},
    {"exchanges": 1, "reasons": True},
    {"exchanges": 3, "reasons": True},
    {"exchanges": 4, "calls": 1},
    {"exchanges": 1, "calls": 2},
    {"exchanges": 3, "calls": 1, "text_beside": True},
    {"exchanges": 3, "calls": 1, "reasons": True},
    {"exchanges": 1, "calls": 1, "ends_in_call": True},
    {"exchanges": 1, "calls": 1, "ends_in_call": True, "text_beside": True},
]
WORDS = "[a-zé ]+"
# The templates, who alone counts a text, that text with the token before it, and why we differ.
EXCEPTIONS = [
    (
        ".*",
        "twin",
        r"(<\|im_end\|>|<end_of_\w+>|<turn\|>|<\|end\|>|</assistant>)(\n|\n?</s>)",
        "It follows the token at which generating stops, so the model never writes it.",
    ),
    ("nemotron.*", "twin", r"\n<think>", "The prompt has written it."),
    ("gemma4_v10", "twin", r"(?s).*<\|channel>thought\n", "The prompt has written it, unless thinking is switched on."),
    (
        "qwen3_(5_think|6|8|thinking_2507)",
        "we",
        r"\n\n",
        "The prompt ends after the first line break of an empty reasoning, so the model writes the second.",
    ),
    (
        "deepseekv4.*",
        "we",
        "<.Assistant.></think>",
        "An earlier turn has it where the prompt has <think>. The twins of GLM-5 count the same token.",
    ),
    (
        "qwen3_5_nothink|laguna(_v2)?",
        "we",
        rf"\n(<think>\n)?{WORDS}\n</think>\n*",
        "The reasoning is in the data and in the sample. The twin passes over it while thinking is switched off.",
    ),
    (
        "diffusion_gemma",
        "we",
        r"(?s).*<\|turn>model\n",
        "After a tool's result, the prompt does not write this header.",
    ),
    (
        "laguna.*|muse_spark",
        "we",
        rf"(?s).*(<assistant>\n?(<think>(\n{WORDS}\n</think>)?|</think>)|<\|start\|>assistant)",
        "The template has generation markers of its own, which decide, and they enclose the header.",
    ),
]


def encoded(template, chat):
    (flagged,) = template.encode([conversation_in(Record("a row", {"messages": chat}), Columns())])
    return (flagged & ~UNCOUNTED).tolist(), (flagged & UNCOUNTED == 0).tolist()


def counted_in(name, chat):
    tokenizer = tokenizer_for(name)
    runs = itertools.groupby(zip(*encoded(ChatTemplate(tokenizer), chat), strict=True), lambda each: each[1])
    return [tokenizer.decode([token for token, _ in run]) for is_counted, run in runs if is_counted]


def by_transformers(tokenizer, name, chat, **options):
    if re.match("idefics|llava|smolvlm", name):
        chat = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    with on_day(USUAL_DAY):
        return tokenizer.apply_chat_template(chat, **options)


def differences(tokenizer, tokens, ours, theirs):
    for sign, run in itertools.groupby(range(len(tokens)), lambda place: ours[place] - theirs[place]):
        if sign:
            places = list(run)
            yield "we" if sign > 0 else "twin", tokenizer.decode(tokens[places[0] - 1 : places[-1] + 1])


def loses_something(tokenizer, name, chat):
    """Gives every text a word of its own, and looks for those. Earlier turns may lose their reasoning."""
    words = (f"word{number}x" for number in itertools.count())
    chat = [each | {key: next(words) for key in ("content", "reasoning_content") if each.get(key)} for each in chat]
    for each in chat:
        if "tool_calls" in each:
            each["tool_calls"] = [call_of(next(words), number) for number, _ in enumerate(each["tool_calls"])]
    wanted = re.findall(r"word\d+x", str([*(x | {"reasoning_content": ""} for x in chat), chat[-1]]))
    if name.startswith("deepseekv3"):
        for call in (call for each in chat for call in each.get("tool_calls", [])):
            call["function"]["arguments"] = str(call["function"]["arguments"])
    try:
        text = by_transformers(tokenizer, name, chat, tokenize=False)
    except Exception as error:
        return type(error).__name__ == "TemplateError"
    return any(each not in text for each in wanted)


def without_markers(template):
    return re.sub(r"(\{%-?\s*)(end)?generation\b", lambda x: x[1] + ("endif" if x[2] else "if true"), template)


@pytest.mark.parametrize("name", WITH_TWINS)
def test_the_counted_tokens_are_the_twins(name):
    tokenizer, twin = tokenizer_for(name), real_template(f"{name}_training")
    own, stripped = ChatTemplate(tokenizer), ChatTemplate(tokenizer_for(name, without_markers(twin)))
    compared, unexplained = 0, set()
    for seed, shape in enumerate(SHAPES):
        chat = seeded_chat(seed, **shape)
        try:
            tokens, ours = encoded(own, chat)
        except UserError:
            assert loses_something(tokenizer, name, chat), shape
            continue
        theirs = by_transformers(tokenizer, name, chat, chat_template=twin, return_assistant_tokens_mask=True)
        if tokens != theirs["input_ids"]:  # then the twin's own text is used, without its markers
            tokens, ours = encoded(stripped, chat)
        assert tokens == theirs["input_ids"], shape
        compared += 1
        for who, text in differences(tokenizer, tokens, ours, theirs["assistant_masks"]):
            if not any(re.fullmatch(x, name) and y == who and re.fullmatch(z, text) for x, y, z, _ in EXCEPTIONS):
                unexplained.add((who, text))
    assert unexplained == set()
    assert compared >= 2


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("glm4moe", "</tool_call><|observation|>"),
        ("gemma4_v5", "<tool_call|><|tool_response>"),
        ("gptoss", '{"what": "tea"}<|call|>'),
        ("inkling", "<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_a_call_ends_as_it_does_before_its_result_and_generating_stops_there(name, ending):
    call = call_of("tea")
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (alone,) = counted_in(name, chat)
    assert alone.endswith(ending)
    assert alone == counted_in(name, [*chat, result_of(call, "Found"), {"role": "assistant", "content": "Here"}])[0]
    encoded(template := ChatTemplate(tokenizer_for(name)), chat)
    assert [alone.index(each) + len(each) for each in template.end_tokens if each in alone] == [len(alone)]


@pytest.mark.parametrize("name", ["deepseekv3", "qwen2_5", "llama3_1"])
@pytest.mark.parametrize("arguments", [{"what": "thé"}, '{"what": "thé"}'])
def test_arguments_come_out_as_json_whether_the_template_takes_text_or_an_object(name, arguments):
    calls = [{"function": {"name": "find", "arguments": arguments}}]
    (answer,) = counted_in(name, [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}])
    assert '{"what": "thé"}' in answer


def test_an_end_token_within_an_argument_does_not_end_the_call():
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call_of("a<|im_end|>b")]}]
    call = '{"name": "find", "arguments": {"what": "a<|im_end|>b"}}'
    assert counted_in("qwen2_5", chat) == [f"<tool_call>\n{call}\n</tool_call><|im_end|>"]


@pytest.mark.parametrize("has_one_question", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_the_work_grows_as_the_conversation_does(name, has_one_question, monkeypatch):
    rendered, apply = [], Renderer.apply

    def counting(self, conversation, **options):
        rendered[-1] += len(conversation.messages)
        return apply(self, conversation, **options)

    monkeypatch.setattr(Renderer, "apply", counting)
    for exchanges in (20, 80):
        chat = seeded_chat(0, exchanges, reasons=True, calls=1, system=True)
        if has_one_question:
            chat = [*chat[:2], *(each for each in chat if "tool_calls" in each or each["role"] == "tool"), chat[-1]]
        rendered.append(0)
        assert len(counted_in(name, chat)) == sum(each["role"] == "assistant" for each in chat)
    assert rendered[1] < 4.5 * rendered[0]
