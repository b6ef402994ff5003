"""The chat templates of real models, read from the installed trl, with tokenizers and conversations for them."""

import random
import re
from importlib import metadata
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(metadata.distribution("trl").locate_file("trl/chat_templates"))  # importing it takes seconds
WITH_TWINS = sorted(each.name.removesuffix("_training.jinja") for each in FOLDER.glob("*_training.jinja"))
_TAGS = re.compile(
    r"<[|｜][^<>\s'{}]+>|<\w+\|>|</?(?:think|tool_call|arg_\w+|assistant|s|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
)
_EOS = {"cohere": "<|END_OF_TURN_TOKEN|>"}
_PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "A thing"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]


def real_template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name, template=None):
    """It has a token for each byte, so that no difference is hidden, and a special one for each tag."""
    own = real_template(name)
    backend = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    of_roles = ["<|user|>", "<|assistant|>"] * name.startswith("phi")  # which it puts together
    backend.add_special_tokens(sorted({*_TAGS.findall(own), *of_roles, "<s>", "</s>"}))
    eos = _EOS.get(name.rstrip("2"), "</s>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template or own
    )


def call_of(what, number=0):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "find", "arguments": {"what": what}}}


def result_of(call, content):
    return {"role": "tool", "name": "find", "tool_call_id": call["id"], "content": content}


def seeded_chat(seed, exchanges, reasons=False, calls=0, text_beside=False, system=False, ends_in_call=False):
    """Its few words recur everywhere, and include the tool's name and the roles."""
    choose = random.Random(seed)

    def text():
        return " ".join(choose.choices(["find", "user", "assistant", "what", "yes", "né"], k=choose.randint(1, 3)))

    def answer(content):
        return {"role": "assistant", "content": content} | ({"reasoning_content": text()} if reasons else {})

    chat = [{"role": "system", "content": text()}] if system else []
    for exchange in range(exchanges):
        chat.append({"role": "user", "content": text()})
        if calls and (exchanges - exchange) % 2:
            made = [call_of(text(), len(chat) + each) for each in range(calls)]
            chat.append(answer(text() if text_beside else "") | {"tool_calls": made})
            if ends_in_call and exchange == exchanges - 1:
                break
            chat += [result_of(each, text()) for each in made]
        chat.append(answer(text()))
    return chat
