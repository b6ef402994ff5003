"""Conversations, a small tokenizer for them, and templates in the formats of several model families."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<|eom_id|>", "<start_of_turn>", "<end_of_turn>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]


def turns(*texts, system=None):
    roles = ("user", "assistant") * len(texts)
    said = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *said] if system else said


CHATS = [
    turns("What is the capital of France?", "Paris."),
    turns("Say yes.", "yes", "Say yes.", "yes", "Again", "yes", system="Be brief."),
    turns("Quote: assistant\nyes<|im_end|> [/INST]", " Café 😀\n\nthat is all \n", "  Thanks ", "You are welcome"),
    turns("Add 2 and 3.", "<think>\nTwo plus three.\n</think>\n\n5", "Twice that?", "<think>\nTen.\n</think>\n\n10"),
    turns("Hello", "Hi", "This one gets no answer"),
]

# << and >> enclose what the assistant writes. They become generation markers, or nothing.
_TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou help.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}<<{{ m.content }}<|im_end|>>>{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    ),
    # It trims the messages, and ends a tool call with a token of its own.
    "llama3": (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\n\n' }}"
        "{% if m.tool_calls %}<<{{ m.tool_calls[0].function | tojson }}<|eom_id|>>>"
        "{% elif m.role == 'assistant' %}<<{{ m.content | trim }}<|eot_id|>>>"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}"
    ),
    # The system prompt joins the first question, and the turns must alternate.
    "gemma": (
        "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
        "{% for m in messages[has_system | int:] %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% elif m.role == 'user' %}<start_of_turn>user\n"
        "{{ messages[0].content + '\n\n' if has_system and loop.first }}{{ m.content | trim }}<end_of_turn>"
        "{% else %}<start_of_turn>model\n<<{{ m.content | trim }}<end_of_turn>>>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model{{ '\n' }}{% endif %}"
    ),
    # There is no header for the assistant, and the system prompt moves to the last question.
    "mistral": (
        "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if messages[0].role == 'system' and m is sameas last }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}<<{{ ' ' + m.content | trim + eos_token }}>>{% endif %}{% endfor %}"
    ),
    # The end-of-text token follows the whole conversation.
    "phi3": (
        "{% for m in messages %}<|{{ m.role }}|>{{ '\n' }}"
        "{% if m.role == 'assistant' %}<<{{ m.content }}<|end|>>>{% else %}{{ m.content }}<|end|>{% endif %}"
        "{{ '\n' }}{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
    ),
    # Only answers after the last question keep their reasoning, and the very last gets an empty one if it has none.
    "qwen3": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% set ns = namespace(question=0) %}{% for m in messages %}"
        "{% if m.role == 'user' and not m.content.endswith('</tool_response>') %}"
        "{% set ns.question = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}<<"
        "{% if loop.index > ns.question and (loop.last or parts | length > 1) %}<think>\n"
        "{{ parts[0].replace('<think>', '').strip() if parts | length > 1 }}\n</think>{{ '\n\n' }}{% endif %}"
        "{{ parts[-1].lstrip('\n') }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{% endfor %}<|im_end|>>>{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    ),
    # Words name the roles.
    "vicuna": (
        "{% for m in messages %}{{ m.role | upper }}:{% if m.role == 'assistant' %}<<{{ ' ' + m.content }}</s>>>"
        "{% else %}{{ ' ' + m.content + ' ' }}{% endif %}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
    ),
}
FAMILIES = list(_TEMPLATES)


def template_of(family, with_markers=False):
    opening, closing = ("{% generation %}", "{% endgeneration %}") if with_markers else ("", "")
    return _TEMPLATES[family].replace("<<", opening)[::-1].replace(">>", closing[::-1])[::-1]


def save_chat_tokenizer(folder, template=None):
    """Byte-level, with merges that cross the edges of messages. It adds a BOS, and has no padding token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([f"{x['role']} {x['content']}\n\n" for chat in CHATS for x in chat], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chat_model(folder="chatty", kind="llama", **settings):
    tokenizer = save_chat_tokenizer(folder, template_of("chatml"))
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    sizes |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    of_llamas = {"intermediate_size": 48, "num_key_value_heads": 1} if kind in ("llama", "mistral") else {}
    config = transformers.AutoConfig.for_model(kind, **sizes | of_llamas | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_rows(rows, path="chats.jsonl"):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def write_chats(chats=CHATS, path="chats.jsonl"):
    return write_rows(({"messages": each} for each in chats), path)


def chat_config(model="chatty", **data):
    data = {"train": "chats.jsonl", "context": 96, "test_fraction": 0} | data
    task = {"model": {"huggingface": model, "task": "causal_lm"}}
    task |= {"training_optimizer_name": "SGD", "lr_params": {"initial_lr": 0.01}}
    return task | {"data": data, "batch_size": 2, "num_updates": 3, "shuffle_data": False}
