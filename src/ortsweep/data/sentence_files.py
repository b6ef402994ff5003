"""The files in which sentence-transformers says how a model's texts are prepared, and how their tokens are pooled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ortsweep.config.data import Data
from ortsweep.data.context import limit_key
from ortsweep.errors import UserError, first_line
from ortsweep.store.pretrained import CONFIG, MODULES, OF_PROMPTS, OF_TEXTS, POOLING, Pretrained, files_matching

QUERY, DOCUMENT = "query", "document"  # the names of the prompts for anchors, and for all that they are to find
# The modes in the order in which they are joined, each with its flag in the form that every version reads.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_CHAIN = ("Transformer", "Pooling", "Normalize")
_UNSUPPORTED = (
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "truncate_dim"),
)
_REMEDY = "Choose another model, or remove that from a copy of its folder."


class Pooling(NamedTuple):
    """How the vectors of a text's tokens become one."""

    modes: tuple[str, ...] = ("mean",)
    normalizes: bool = False
    includes_prompt: bool = True


def pooling_of(source: Pretrained) -> Pooling:
    """Returns the mean unless the model's files name another. Raises UserError for any module beyond these."""
    modules, paths = _read(source, MODULES, list), {}
    for place, module in enumerate(modules):
        kind, path = (str(module.get(key, "")) if isinstance(module, dict) else "" for key in ("type", "path"))
        is_own, name = kind.startswith("sentence_transformers."), kind.rpartition(".")[2]
        if not is_own or (name,) != _CHAIN[place : place + 1] or (path and not place):
            raise UserError(
                f"{source} has the module {name or module} in its {MODULES}. Only a Transformer, its Pooling and a "
                f"Normalize are supported, in that order. {_REMEDY}"
            )
        paths[name] = path
    if "Pooling" not in paths:
        return Pooling()
    if source.folder / (file := f"{paths['Pooling']}/{CONFIG}") not in files_matching(source.folder, [POOLING]):
        raise UserError(f"{source} has no pooling in {file}, which its {MODULES} names. Keep it in 1_Pooling/{CONFIG}.")
    config = _read(source, file, dict)
    named = config.get("pooling_mode") or [mode for mode, flag in _MODES.items() if config.get(flag)] or "mean"
    modes = tuple(map(str, named)) if isinstance(named, list) else (str(named),)
    for mode in (mode for mode in modes if mode not in _MODES):
        raise UserError(f"{source} pools by '{mode}' in {file}. Set one of {', '.join(_MODES)} there.")
    return Pooling(modes, "Normalize" in paths, config.get("include_prompt", True))


def preparation_of(source: Pretrained, tokenizer: Any, data: Data) -> dict[str, Any]:
    """Returns the facts of dataset.json by which texts are prepared, in training and afterwards.

    The model's own length bounds an automatic context. A given one can only raise that length.
    """
    of_texts, of_prompts = _read(source, OF_TEXTS, dict), _read(source, OF_PROMPTS, dict)
    for file, config in {OF_TEXTS: of_texts, OF_PROMPTS: of_prompts}.items():
        for key in filter(config.get, _UNSUPPORTED):
            raise UserError(f"{source} sets `{key}` in its {file}, which is not supported. {_REMEDY}")
    if "message" in (of_texts.get("modality_config") or ()):
        raise UserError(f"{source} has a chat template for its texts, as `message` in its {OF_TEXTS}. {_REMEDY}")
    prompts = {name: text or "" for name, text in (of_prompts.get("prompts") or {}).items()}
    if (usual := of_prompts.get("default_prompt_name")) and usual not in (*prompts, QUERY, DOCUMENT):
        raise UserError(f"{source} has no prompt '{usual}', which its {OF_PROMPTS} names as the default. Add it.")
    for role, names in {QUERY: [QUERY], DOCUMENT: [DOCUMENT, "passage", "corpus"]}.items():
        given = [prompts[name] for name in names if name in prompts]
        prompts[role] = max(given, key=bool) if given else prompts.get(usual, "")
    config = _read(source, CONFIG, dict)
    positions = max(config.get("max_position_embeddings") or config.get("n_positions") or 0, data.context)
    own_limit = of_texts.get("max_seq_length") or min(tokenizer.model_max_length, positions)
    facts = {"prompts": prompts, "default_prompt_name": usual, "lower_case": bool(of_texts.get("do_lower_case"))}
    return facts | {limit_key(): (min if data.is_limit() else max)(own_limit, data.context)}


def require_prompts(source: Pretrained, facts: Mapping[str, Any]) -> None:
    """Raises UserError if the model has prompts, and the texts got none from the files beside their tokenizer."""
    own = _read(source, OF_PROMPTS, dict).get("prompts") or {}
    if any(own.values()) and "prompts" in facts and not any(facts["prompts"].values()):
        raise UserError(
            f"{source} has prompts in its {OF_PROMPTS}, but they are read from the tokenizer's folder, which has none. "
            f"Copy that file and {OF_TEXTS} there, or remove `data.tokenizer`."
        )


def prepared(text: str, role: str | None, facts: Mapping[str, Any]) -> str:
    """Returns what the tokenizer gets for a QUERY, a DOCUMENT, or a text that is not known to be either."""
    text = facts["prompts"].get(role or facts["default_prompt_name"], "") + text
    return text.lower() if facts["lower_case"] else text


def write_sentence_files(pooling: Pooling, width: int, facts: Mapping[str, Any], folder: Path) -> None:
    """Writes those with which sentence-transformers gives a model of this width the vectors that it trained with."""
    chain = enumerate(_CHAIN[: 2 + pooling.normalizes])
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in chain
    ]
    modes: dict[str, Any] = {flag: mode in pooling.modes for mode, flag in _MODES.items()}
    if pooling.modes != tuple(mode for mode in _MODES if mode in pooling.modes):  # flags cannot tell another order
        modes = {"pooling_mode": pooling.modes}
    contents: dict[str, Any] = {
        MODULES: modules,
        f"1_Pooling/{CONFIG}": {"word_embedding_dimension": width, **modes, "include_prompt": pooling.includes_prompt},
    }
    if "prompts" in facts:  # unless the data came tokenized
        contents[OF_TEXTS] = {"max_seq_length": facts[limit_key()], "do_lower_case": facts["lower_case"]}
        contents[OF_PROMPTS] = {key: facts[key] for key in ("prompts", "default_prompt_name")}
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _read(source: Pretrained, name: str, kind: type) -> Any:
    """A file that is not there is empty."""
    try:
        content = json.loads((source.folder / name).read_bytes())
    except FileNotFoundError:
        return kind()
    except ValueError as error:
        raise UserError(f"{source} has a damaged {name} ({first_line(error)}). Copy it again.") from None
    if not isinstance(content, kind):
        raise UserError(f"{source} has a {name} that sentence-transformers did not write. Copy it again.")
    return content
