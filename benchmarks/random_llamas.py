"""Writes Llamas with random weights, one tensor at a time, so that any size fits the memory."""

import json
from pathlib import Path

import torch
from contenders import quiet_transformers

from ortsweep.ir.tensor_index import header_for

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LLAMAS = {
    "1.2B": (2048, 8192, 16, 32, 8, 128256),  # Llama 3.2's
    "7B": (4096, 11008, 32, 32, 32, 32000),  # Llama 2's
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3's
    "70B": (8192, 28672, 80, 64, 8, 32000),  # Llama 2's
}
_FILE_BYTES = 4 * 10**9


def write_llama(name: str, folder: Path, has_holes: bool = False) -> None:
    """In bfloat16. If the files have holes, all weights are zero and take no room on the disk."""
    transformers, sizes = quiet_transformers(), dict(zip([*SIZES, "vocab_size"], LLAMAS[name], strict=True))
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=4096, tie_word_embeddings=name == "1.2B", dtype="bfloat16"
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        blanks = dict(transformers.LlamaForCausalLM(config).bfloat16().named_parameters())
    files, written = dict[str, dict[str, torch.Tensor]](), 0
    for key, blank in blanks.items():
        files.setdefault(f"model-{written // _FILE_BYTES}.safetensors", {})[key] = blank
        written += blank.nbytes
    torch.manual_seed(0)
    for file, held in files.items():
        with (folder / file).open("wb") as stream:
            stream.write(header_for({key: ("BF16", tuple(x.shape), x.nbytes) for key, x in held.items()}))
            if has_holes:
                stream.truncate(stream.tell() + sum(x.nbytes for x in held.values()))
                continue
            for blank in held.values():
                values = torch.empty(blank.shape).uniform_(-0.03, 0.03) + (blank.ndim == 1)
                stream.write(values.bfloat16().view(torch.uint8).numpy().data)
    index = {"metadata": {}, "weight_map": {key: file for file, held in files.items() for key in held}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
