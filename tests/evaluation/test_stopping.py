"""Under real templates, a model that has learnt its data by heart writes whole answers and calls, and then stops."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ortsweep.data.readers.conversations.calendar import on_day
from ortsweep.evaluation.predict import predict
from ortsweep.jobs.evaluate import evaluate
from ortsweep.report.summary import summarize
from ortsweep.store.template_days import USUAL_DAY
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.chats import chat_config, write_chats
from support.pretrained import trained
from support.real_templates import call_of, result_of, tokenizer_for

pytestmark = pytest.mark.slow

CALL = call_of("tea")
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CHATS = [
    [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So.", "reasoning_content": "Hm"}],
    [{"role": "user", "content": "Tea?"}, CALLING],
    [{"role": "user", "content": "Price!"}, CALLING, result_of(CALL, "9"), {"role": "assistant", "content": "Nine."}],
]
# What the model must write for each of those. A bar stands before the token that ends it.
WRITTEN = {
    "gptoss": [
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So.¦<|return|>",
        ' to=functions.find<|channel|>commentary json<|message|>{"what": "tea"}¦<|call|>',
        "<|channel|>final<|message|>Nine.¦<|return|>",
    ],
    "qwen3": [
        "<think>\nHm\n</think>\n\nSo.¦<|im_end|>",
        '<think>\n\n</think>\n\n<tool_call>\n{"name": "find", "arguments": {"what": "tea"}}\n</tool_call>¦<|im_end|>',
        "<think>\n\n</think>\n\nNine.¦<|im_end|>",
    ],
    "glm5_3": [
        "Hm</think>So.¦<|user|>",
        "</think><tool_call>find<arg_key>what</arg_key><arg_value>tea</arg_value></tool_call>¦<|observation|>",
        "</think>Nine.¦<|user|>",
    ],
    "gemma4_v5": [
        "<|channel>thought\nHm\n<channel|>So.¦<turn|>",
        '<|tool_call>call:find{what:<|"|>tea<|"|>}<tool_call|>¦<|tool_response>',
        "Nine.¦<turn|>",
    ],
    "mistral_large_4": ["[THINK]Hm[/THINK]So.¦</s>", '[TOOL_CALLS]find[ARGS]{"what": "tea"}¦</s>', "Nine.¦</s>"],
}
LEARNING = {"training_optimizer_name": "Adam", "lr_params.initial_lr": 0.005, "num_updates": 150, "batch_size": 3}


def save_model_for(name):
    tokenizer = tokenizer_for(name)
    tokenizer.add_tokens(["analysis", "assistant", "commentary", "functions", "arguments"])  # or it learns for longer
    tokenizer.save_pretrained("chatty")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("chatty")
    return tokenizer


@pytest.mark.parametrize("name", WRITTEN)
def test_whole_answers_and_calls_through_transformers_peft_and_predict(name, workdir):
    tokenizer = save_model_for(name)
    write_chats(CHATS)
    config = chat_config(test="chats.jsonl", test_fraction=None, context=512) | {"lora": {"rank": 16}}
    evaluate(trial := trained(config, LEARNING))
    summarize(plan_sweep(trial.config))

    merged = transformers.AutoModelForCausalLM.from_pretrained("results/best/huggingface")
    stopping = transformers.GenerationConfig.from_pretrained("results/best/adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("results/best/adapter", generation_config=stopping)
    for model in (merged, adapted):
        for chat, expected in zip(CHATS, WRITTEN[name], strict=True):
            with on_day(USUAL_DAY):
                prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(**prompt, max_new_tokens=90)[0, prompt["input_ids"].shape[1] :]
            assert tokenizer.decode(tokens) == expected.replace("¦", "")

    predict(Path("results/best"), Path("chats.jsonl"), Path("out.csv"))
    # What the template puts around every plain answer is left out.
    reasoned, call, _ = (each.partition("¦")[0] for each in WRITTEN[name])
    assert [row["answer"] for row in project.table("out.csv")] == [
        reasoned,
        re.sub(r"^(<think>\s*)?</think>\s*", "", call),
        "Nine.",
    ]
