"""The jobs as a well-informed user of PyTorch trains them, with autocast and fused AdamW.

GPT-2 and BERT have padded batches and SDPA, and are compiled whole. The others have PEFT, Liger Kernel and unpadded
flash attention. Those two kernels need a GPU, so on a CPU plain operators stand in for them.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import adamw_for, quiet_transformers, update_with
from gpu_jobs import IGNORED, Job, Text, batches_of, padded
from torch import Tensor

# With Liger's own 1, the loss reads the output layer anew for every 64 tokens.
_LIGERS_CHUNK = 16


def is_compiled_whole(job: Job) -> bool:
    return job.architecture["model_type"] in ("gpt2", "bert")


def packages_for(job: Job, device: str) -> list[str]:
    """Returns the modules that the job's rivals import."""
    modules = [
        "transformers",
        "accelerate",
        *["peft"] * bool(job.lora),
        *["bitsandbytes"] * (job.quantization == "nf4"),
    ]
    return modules + ["liger_kernel", "triton"] * (device == "cuda" and not is_compiled_whole(job))


class Rival:
    def __init__(self, job: Job, folder: Path, device: str, compiled: bool) -> None:
        self._device, self._on_host = torch.device(device), dict[Tensor, Tensor]()
        if compiled:
            torch._dynamo.config.fail_on_recompile_limit_hit = True  # or it would silently run eagerly
        make = _padded_loss if is_compiled_whole(job) else _unpadded_loss
        self._model, loss_of, arrays_of = make(job, folder, self._device, compiled)
        batches = [{name: self._pinned(x) for name, x in arrays_of(each).items()} for each in batches_of(job)]

        def loss_at(number: int) -> Tensor:
            batch = batches[(number - 1) % len(batches)]
            inputs = {name: x.to(device, non_blocking=True) if torch.is_tensor(x) else x for name, x in batch.items()}
            with torch.autocast(device, torch.bfloat16):
                return loss_of(**inputs)

        self._optimizer = adamw_for(self._model, job.rate)
        self.update = update_with(self._optimizer, loss_at)
        self.trained_weights = sum(each.numel() for each in self._model.parameters() if each.requires_grad)

    def _pinned(self, values: np.ndarray | int) -> Tensor | int:
        if isinstance(values, int):
            return values
        return torch.from_numpy(values).pin_memory() if self._device.type == "cuda" else torch.from_numpy(values)

    def _state(self) -> list[Tensor]:
        return [*self._model.parameters(), *(x for each in self._optimizer.state.values() for x in each.values())]

    def make_room(self) -> None:
        """Three contenders' weights would not fit beside one's activations. What is frozen is copied out only once."""
        self._optimizer.zero_grad()
        for tensor in self._state():
            tensor.data = self._on_host[tensor] if tensor in self._on_host else tensor.data.cpu()
        self._on_host = {each: each.data for each in self._model.parameters() if not each.requires_grad}

    def come_back(self) -> None:
        for tensor in self._state():
            tensor.data = tensor.data.to(self._device)


_Training = tuple[Any, Callable[..., Tensor], Callable[[list[Text]], dict[str, Any]]]  # the model, its loss, its inputs


def _load(job: Job, folder: Path, device: torch.device, **options: Any) -> Any:
    transformers = quiet_transformers()
    if job.quantization == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    # Trained weights are float32, as ortsweep's are. With `use_kernels`, loading would need a network.
    dtype = torch.bfloat16 if job.lora else torch.float32
    kind = getattr(transformers, job.auto_class)
    model = kind.from_pretrained(folder, dtype=dtype, device_map={"": device}, use_kernels=False, **options)
    model.config.use_cache = False
    return model.train()


def _padded_loss(job: Job, folder: Path, device: torch.device, compiled: bool) -> _Training:
    model = _load(job, folder, device, attn_implementation="sdpa")
    model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)  # cuBLAS is slow at odd sizes

    def loss_of(labels: Tensor, **inputs: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten())

    return model, torch.compile(loss_of) if compiled else loss_of, lambda texts: padded(job, texts)


def _unpadded_loss(job: Job, folder: Path, device: torch.device, compiled: bool) -> _Training:
    attention = flash_attention if device.type == "cuda" else attention_text_by_text
    quiet_transformers().AttentionInterface.register("unpadded", torch.compiler.disable(attention))
    options = {"experts_implementation": "grouped_mm"} if (is_mixture := "num_experts" in job.architecture) else {}
    if device.type == "cuda" and not compiled:  # Inductor fuses the plain layers better
        kind, liger = job.architecture["model_type"], importlib.import_module("liger_kernel.transformers")
        # In a mixture, `swiglu` would replace the experts.
        getattr(liger, f"apply_liger_kernel_to_{kind}")(swiglu=not is_mixture, fused_linear_cross_entropy=False)
    model = _load(job, folder, device, attn_implementation="unpadded", **options)
    if job.lora:
        _add_adapters(model, job.lora)
    for layer in model.model.layers if compiled else ():
        layer.compile(dynamic=len({len(text.ids) for text in batches_of(job)[0]}) > 1)
    head_loss = ligers_loss if device.type == "cuda" else plain_loss

    def loss_of(counted: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        hidden = model.model(**inputs).last_hidden_state[0].index_select(0, counted)
        return head_loss(hidden, model.lm_head.weight, labels)

    return model, loss_of, in_one_row


def _add_adapters(model: Any, lora: dict[str, Any]) -> None:
    import peft

    # PEFT takes a mixture's stacks of matrices by the names of parameters, and not of modules.
    stacks = {name.rpartition(".")[2] for name, each in model.named_parameters() if each.ndim == 3}
    targets = set(lora.get("targets", ()))
    chosen = {"target_modules": targets - stacks or "all-linear", "target_parameters": sorted(targets & stacks)}
    peft.get_peft_model(model, peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], **chosen))
    for each in model.modules():
        if isinstance(each, peft.tuners.lora.LoraLayer):
            each.cast_input_dtype_enabled = False  # to float32, only for autocast to narrow it again
    # The experts' adapters give their module a new class at every call, for which Dynamo would compile anew.
    of_experts = peft.tuners.lora.layer.ParamWrapper
    of_experts.forward = torch.compiler.disable(of_experts.forward)


def in_one_row(texts: list[Text]) -> dict[str, Any]:
    """Returns what transformers' collator for flash attention gives, and the places of the tokens that count."""
    ids, labels = map(np.concatenate, zip(*texts, strict=True))
    lengths, counted = [len(each.ids) for each in texts], np.flatnonzero(labels != IGNORED)
    return {
        "input_ids": ids[None],
        "position_ids": np.concatenate([np.arange(each) for each in lengths])[None],
        "cu_seq_lens_q": np.cumsum([0, *lengths], dtype=np.int32),
        "max_length_q": max(lengths),
        "counted": counted,
        "labels": labels[counted],
    }


def flash_attention(
    module: Any, *tensors: Tensor, scaling: float, cu_seq_lens_q: Tensor, max_length_q: int, **unused: Any
) -> tuple[Tensor, None]:
    """FlashAttention 2 as torch has it built in. The first three tensors are [1, heads, tokens, width]."""
    query, key, value = (each.squeeze(0).transpose(0, 1).bfloat16() for each in tensors[:3])
    offsets, longest = 2 * [cu_seq_lens_q], 2 * [max_length_q]
    mixed, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *offsets, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scaling
    )
    return mixed.unsqueeze(0), None


def attention_text_by_text(
    module: Any, *tensors: Tensor, scaling: float, cu_seq_lens_q: Tensor, **unused: Any
) -> tuple[Tensor, None]:
    texts = zip(*(each.split(cu_seq_lens_q.diff().tolist(), 2) for each in tensors[:3]), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    mixed = [attend(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in texts]
    return torch.cat(mixed, 2).transpose(1, 2), None


def ligers_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, labels, chunk_mem_const=_LIGERS_CHUNK)


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(hidden @ weight.T, labels)
