"""All that the compiler is told: its options, and where its inputs and outputs are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ortsweep.config.settings import Lora
from ortsweep.store.blueprint import Roles


@dataclass(frozen=True)
class CompileOptions:
    """The choices that shape the compiled graphs. A field without a comment is the config key of the same name."""

    is_exported: bool = False  # the file is our own export of a PyTorch module, by any release
    loss: str = "cross_entropy"
    loss_args: Mapping[str, Any] = field(default_factory=dict)  # those that shape the graph
    together: int = 1  # samples in a group, if the conversion made any
    output: str | None = None  # the key `model.output`, unless an export has put that output first
    class_axis: int | None = None
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | str = ()
    mixup: bool = False  # `data.augment.mixup` is set
    weights_to_train: Sequence[str] = ()
    weights_not_to_train: Sequence[str] = ()
    lora: Lora | None = None
    quantization: str | None = None  # the key `model.quantization`
    seed: int = 0  # of the adapters
    roles: Roles | None = None  # of a Hugging Face model's weights, under LoRA
    input_name_map: Mapping[str, str] = field(default_factory=dict)
    class_names: Sequence[str] = ()  # that the labels stand for, if the conversion found any
    drops_missing: bool = False  # `data.missing` is `drop`
    is_causal_lm: bool = False  # `model.task` says so
    most_labels: int | None = None  # that count in a sample, if the conversion vouches for that
    separate_documents: bool = False
    narrow_type: str | None = None  # "float16" or "bfloat16" under mixed precision
    tensor_parallel_size: int = 1  # the key `horizontal_parallel_size`
    pipeline_parallel_size: int = 1
    pipeline_partition_cut_list: Sequence[Sequence[str]] = ()
    targets: Sequence[str] = ("native",)  # that the trials will probably run. They are built and measured at once
    needs_torch: bool = False  # refuse a model that the torch executor cannot run
    skip_padding: bool = True

    def without_the_trial(self) -> "CompileOptions":
        """Returns the options without those that only fit the model to one trial's data and adapters."""
        general = replace(self, seed=0, lora=None, roles=None, class_names=(), most_labels=None)
        return replace(general, quantization=None, targets=(), needs_torch=False, skip_padding=True)

    @property
    def is_partitioned(self) -> bool:
        """Whether the model itself is spread over several ranks."""
        return self.tensor_parallel_size > 1 or self.pipeline_parallel_size > 1


@dataclass(frozen=True)
class CompilePaths:
    """The files that the compiler reads, and the folder that it writes."""

    model: Path  # an ONNX file
    train_shards: Path  # a folder of .pb files, whose samples give the shapes of the inputs
    artifacts: Path
    output_dir: Path | None = None  # of the results with which the artifacts may share their weights
    teacher: Path | None = None  # the export of `loss_args.teacher`
