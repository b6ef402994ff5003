"""Every part of a row reaches the sample and counts as it should, or the conversion stops."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from ortsweep.data.readers.unlabelled import NewData
from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.chats import chat_config, save_chat_tokenizer, template_of, turns, write_chats, write_rows
from support.converted_chats import answers_in, converted, samples_of, save_empty_model
from support.project import trial_of
from support.real_templates import TOOLS, call_of, real_template, result_of

QUESTION = {"role": "user", "content": "Go"}
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
# Reasoning, a call and an answer are each a block. Only the last answer ends with </s>.
BLOCKS = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.thinking and (loop.last or m.tool_calls) %}"
    "mull {{ m.thinking }}<|end|><|assistant|>{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "use {{ f.name }} {{ f.arguments.what }}<|eom_id|>{% else %}{{ m.content }}"
    "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}{% endfor %}" + PROMPT
)
CALLS_FIRST = (
    "{% for m in messages %}<|{{ m.role }}|>{% for c in m.tool_calls %}{{ c.function.name }}"
    "({{ c.function.arguments }}) {% endfor %}{{ m.content }}<|end|>{% endfor %}" + PROMPT
)
SWITCHED = "{{ 'brief' if enable_thinking is false else 'long' }} {{ effort }}" + template_of("phi3")


@pytest.fixture(autouse=True)
def tokenizer(workdir):
    save_empty_model()
    return save_chat_tokenizer("chatty", template_of("chatml"))


def answer(content="", **more):
    return {"role": "assistant", "content": content, **more}


def texts_in(trial, tokenizer):
    return [tokenizer.decode(tokens) for tokens, _ in samples_of(trial)]


def end_tokens_of(trial, tokenizer):
    return tokenizer.convert_ids_to_tokens(read_description(trial.inputs.data.converted)["end_token_ids"])


def prompts_for(trial, source, tokenizer):
    folder = trial.inputs.data.converted
    new = NewData(folder, read_description(folder), "labels", None)
    return [tokenizer.decode(prompt) for each in new.read(Path(source)) for prompt in each.prompts]


def test_the_token_that_closes_reasoning_does_not_stop_generating(tokenizer):
    write_chats([[QUESTION, answer("a", thinking="gone"), QUESTION, answer("b", thinking="why")]])
    trial = converted(chat_template=BLOCKS)
    assert answers_in(trial, tokenizer) == ["a<|end|>mull why<|end|><|assistant|>b</s>"]
    assert end_tokens_of(trial, tokenizer) == ["</s>"]


def test_a_call_counts_after_reasoning_that_names_the_tool(tokenizer):
    write_chats([[QUESTION, answer(thinking="I find it", tool_calls=[call_of("tea")])]])
    trial = converted(chat_template=BLOCKS)
    assert answers_in(trial, tokenizer) == ["mull I find it<|end|><|assistant|>use find tea<|eom_id|>"]
    assert end_tokens_of(trial, tokenizer) == ["</s>", "<|eom_id|>"]


def test_text_after_a_call_counts_and_arguments_are_not_written_as_python(tokenizer):
    write_chats([[QUESTION, answer("I find it", tool_calls=[call_of("tea")])]])
    assert answers_in(converted(chat_template=CALLS_FIRST), tokenizer) == ['find({"what": "tea"}) I find it<|end|>']


def test_parquet_adds_no_arguments_to_a_call(tokenizer):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "x"}}]
    rows = [{"messages": [QUESTION, answer(tool_calls=[each])]} for each in calls]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "chats.parquet")
    trial = converted(train="chats.parquet", chat_template=CALLS_FIRST)
    assert answers_in(trial, tokenizer) == ['f({"a": 1}) <|end|>', 'g({"b": "x"}) <|end|>']


def test_a_template_that_numbers_its_answers(tokenizer):
    write_chats([turns(*"ab" * 8)])
    numbered = (
        "{% for m in messages %}{{ 'Turn %d:' % loop.index }}{{ m.content }}</s>{% endfor %}"
        "{{ 'Turn %d:' % (messages | length + 1) if add_generation_prompt }}"
    )
    assert answers_in(converted(chat_template=numbered, context=300), tokenizer) == ["b</s>" * 8]


def test_an_answer_that_begins_as_the_prompt_does_counts_whole(tokenizer):
    write_chats([turns("a", "Zq yes")])
    prefilled = template_of("phi3").replace("'<|assistant|>\n' if", "'<|assistant|>\nZx:' if")
    assert answers_in(converted(chat_template=prefilled), tokenizer) == ["Zq yes<|end|>"]


@pytest.mark.parametrize("weight", [{"Weight": 0}, {" WEIGHT": "0"}, {"weight": 0.0}, {"weight": False}])
def test_a_weight_of_zero_in_any_spelling(weight, tokenizer):
    write_chats([[QUESTION, answer("a", **weight), QUESTION, answer("b", Weight=1)]])
    assert answers_in(converted(), tokenizer) == ["b<|im_end|>"]


CUTTING = template_of("phi3").replace("{{ m.content }}", "{{ m.content.rpartition('%s')[2] }}")
ONE_END = BLOCKS.replace("</s>", "<|end|>")


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            "smollm2",
            [answer("a", reasoning_content="b")],
            "reasoning in message 2. To learn it, .*`data.chat_template`",
        ),
        ("smollm2", [answer("a", Thinking="b"), QUESTION, answer("c")], "the reasoning in message 2"),
        ("qwen3", [answer("a", rationale="b")], "the reasoning in message 2"),
        ("deepseek_r1_distill", [answer("<think>why</think>a")], "ends in '<think>why' in message 2. To learn it"),
        (CUTTING.replace("%s", "Answer:"), [answer("Well then. Answer: a")], "ends in 'Well' in message 2"),
        ("llama3_1", [answer("Wait", tool_calls=[call_of("a")])], "the text beside the tool call, 'Wait' in"),
        ("gptoss", [answer(tool_calls=[call_of("a"), call_of("b")])], "the tool call in message 2"),
        (CALLS_FIRST.replace(".arguments", ".name"), [answer(tool_calls=[call_of(1)])], "the arguments of the tool"),
        ("olmo3_think", [answer("a"), result_of(call_of("a"), "b"), answer("c")], "message 3, of the role 'tool'"),
        (template_of("mistral"), [answer("a"), {"role": "system", "content": "b"}], "of the role 'system'"),
        ("smollm2", {"tools": TOOLS}, "the column 'tools'"),
        ("smollm2", {"chat_template_kwargs": {"persona": "a cook"}}, "never reads 'persona'"),
        ("smollm2", {"chat_template_kwargs": {"tokenize": True}}, "transformers' own argument"),
        ("smollm2", {"chat_template_kwargs": [1]}, "is no JSON object"),
        ("smollm2", [answer("a", weight=0.5)], "has the weight 0.5"),
        (ONE_END, [answer("a", thinking="b")], "so the model would stop halfway"),
    ],
)
def test_what_would_be_lost_stops_the_conversion(template, row, expected):
    write_rows([{"messages": [QUESTION, *row]} if isinstance(row, list) else {"messages": turns("a", "b")} | row])
    with pytest.raises(UserError, match=f"line 1.*{expected}"):
        converted(chat_template=template if "{%" in template else real_template(template))


def test_reasoning_that_is_not_to_be_learnt_may_be_lost(tokenizer):
    write_chats([[QUESTION, answer("a", reasoning_content="b", weight=0), QUESTION, answer("c")]])
    assert answers_in(converted(), tokenizer) == ["c<|im_end|>"]


def test_arguments_reach_the_template_in_training_and_in_predicting(tokenizer):
    chat, args = turns("a", "b"), {"enable_thinking": False, "effort": "none"}
    rows = [{"messages": chat}, {"messages": chat, "chat_template_kwargs": {"enable_thinking": True, "effort": None}}]
    trial = converted(train=write_rows(rows), chat_template=SWITCHED, chat_template_args=args)
    expected = ["brief none", "long none"]
    assert [each.partition("<|")[0] for each in texts_in(trial, tokenizer)] == expected
    assert prompts_for(trial, "chats.jsonl", tokenizer) == [f"{x}<|user|>\na<|end|>\n<|assistant|>\n" for x in expected]
    with pytest.raises(UserError, match=r"`data\.chat_template_args`: the chat template never reads 'efort'"):
        converted(chat_template=SWITCHED, chat_template_args={"efort": 1})


def test_new_prompts_get_the_arguments_that_all_rows_had(tokenizer):
    args = [json.dumps({"enable_thinking": False, "effort": each}) for each in "xy"]
    write_rows({"messages": turns("a", "b"), "chat_template_kwargs": each} for each in args)
    Path("new.txt").write_text("a")
    trial = converted(chat_template=SWITCHED)
    assert [each.partition("<|")[0] for each in texts_in(trial, tokenizer)] == ["brief x", "brief y"]
    assert prompts_for(trial, "new.txt", tokenizer) == ["brief <|user|>\na<|end|>\n<|assistant|>\n"]


def test_only_arguments_that_are_given_rename_a_trial():
    write_chats()
    unset, empty, given = (
        trial_of(base=chat_config(**data)).paths.name
        for data in ({}, {"chat_template_args": {}}, {"chat_template_args": {"effort": 1}})
    )
    assert unset == empty != given


ALPACA = [["Add.", "2 and 3", "5"], ["Say yes.", "", "yes"], ["", "Hello", "Hi"]]


@pytest.mark.parametrize("named", [{}, {"prompt": "instruction", "completion": "output"}])
@pytest.mark.parametrize("file", ["alpaca.json", "alpaca.csv"])
def test_alpacas_input_follows_its_instruction(file, named, tokenizer):
    names = ["Instruction", "INPUT", "output"]
    with Path(file).open("w", newline="") as stream:
        if file.endswith("csv"):
            csv.writer(stream, delimiter=";").writerows([names, *ALPACA])
        else:
            json.dump([dict(zip(names, row, strict=True)) for row in ALPACA], stream)
    chats = [turns("Add.\n\n2 and 3", "5"), turns("Say yes.", "yes"), turns("Hello", "Hi")]
    trial = converted(train=file, **named)
    assert texts_in(trial, tokenizer) == tokenizer.apply_chat_template(chats, tokenize=False)
    assert answers_in(trial, tokenizer) == ["5<|im_end|>", "yes<|im_end|>", "Hi<|im_end|>"]
    expected = tokenizer.apply_chat_template([x[:1] for x in chats], tokenize=False, add_generation_prompt=True)
    assert prompts_for(trial, file, tokenizer) == expected


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm"])
def test_arguments_for_a_template_that_is_not_used_are_refused(task):
    config = chat_config(train=write_rows([{"text": "a"}]), chat_template_args={"effort": 1})
    with pytest.raises(UserError, match=r"data\.chat_template_args.* no effect"):
        convert(trial_of({"model.task": task}, config))
