"""The memory that a rank needs to train: its model state, its activations, and the process itself."""

from dataclasses import dataclass

from ortsweep.config.settings import Settings
from ortsweep.machine import cpu_has_bfloat16
from ortsweep.memory.footprint import LOGITS_AT_ONCE, Footprint, GraphFootprint, StageFootprint, bytes_at

MB, GB = 2**20, 2**30

LIBRARIES = 270 * MB  # Python with torch, ONNX Runtime and Snakemake's wrapper of a script
SNAKEMAKE = 800 * MB  # two of its processes wrap a cluster job on its first node
HOST_BESIDE_A_GPU = 4000 * MB  # the same with CUDA's libraries and NCCL's buffers
GPU_CONTEXT = 1024 * MB  # CUDA's kernels and NCCL's buffers on the card, which `gpu_mem_limit_in_gb` does not count
_BYTES_OF_A_NODE = 12_000  # its kernel, its place in the executor's plan, and what loading the graph leaves behind
_BYTES_OF_A_LOGIT = 8  # itself and its log-probability
_COPIES_OF_CONSTANTS = 2  # the graph's, and the executor's


@dataclass(frozen=True)
class RankMemory:
    """The predicted peak of the ranks of one pipeline stage, in bytes."""

    on_gpu: bool
    state: int  # weights, gradients and the optimizer's moments
    activations: int
    process: int  # on the host, with what passes through it when the model is written
    saved: int  # the part of `state` that a checkpoint holds

    @property
    def gpu(self) -> int:
        """What the rank allocates on its GPU."""
        return self.state + self.activations if self.on_gpu else 0

    @property
    def host(self) -> int:
        """A GPU's state passes through the host when it is saved."""
        return self.process + (self.saved if self.on_gpu else self.state + self.activations)


def predict(settings: Settings, footprint: Footprint, on_gpu: bool, target: str | None = None) -> list[RankMemory]:
    """Returns the memory of one rank of each pipeline stage. `target` is by default the one that would run here."""
    target = target or possible_targets(settings, on_gpu)[0]
    predicted, batch_size = [], footprint.samples_at(settings.batch_size)
    for number, stage in enumerate(footprint.stages):
        graph = stage.graphs.get(target) or next(iter(stage.graphs.values()))
        state, saved = _model_state(settings, stage, graph, on_gpu)
        activations = _activations(settings, graph, footprint, len(footprint.stages) - number)
        logits = min(bytes_at([graph.logits], batch_size), LOGITS_AT_ONCE["cuda" if on_gpu else "cpu"])
        activations += _BYTES_OF_A_LOGIT * logits
        if settings.evaluation_period:
            activations = max(activations, evaluation_activations(stage, target, batch_size))
        process = HOST_BESIDE_A_GPU if on_gpu else LIBRARIES
        process += _BYTES_OF_A_NODE * graph.nodes + _COPIES_OF_CONSTANTS * graph.constant_bytes
        process += 0 if number else _for_writing_the_model(settings, footprint)
        predicted.append(RankMemory(on_gpu, state, activations, process, saved))
    return predicted


def possible_targets(settings: Settings, on_gpu: bool) -> list[str]:
    """The graphs that may run, which under bfloat16 depends on the processor. This machine's comes first."""
    if settings.is_bound_to_torch or (on_gpu and settings.executor == "auto"):
        return ["torch"]
    if on_gpu:
        return ["cuda"]
    if settings.executor == "auto" and settings.use_bfloat16:
        return ["torch", "cpu"] if cpu_has_bfloat16() else ["cpu", "torch"]
    return ["cpu" if settings.use_mixed_precision else "native"]


def _model_state(settings: Settings, stage: StageFootprint, graph: GraphFootprint, on_gpu: bool) -> tuple[int, int]:
    """Returns the bytes of all state, and of the part that is saved."""
    zero, replicas, sharding = settings.deepspeed_zero.stage, settings.data_parallel_size, settings.sharding
    own = -(-stage.trained // replicas) if zero else stage.trained
    copies = len(settings.update_rule.moments) + bool(settings.optimizer.ema_decay)  # an average is held as a moment is
    moments = 4 * own * copies
    weights = (4 + 2 * settings.use_mixed_precision) * stage.trained + stage.frozen_bytes
    if zero == 3:
        weights = weights // replicas + (graph.one_block if sharding.overlap is False else graph.two_blocks)
    weights += stage.widened_bytes
    gradients = 4 * stage.trained
    if zero >= 2:
        # Gradients pass through a window, or through two while one of them travels.
        overlaps = on_gpu if sharding.overlap is None else sharding.overlap
        gradients = 4 * (own + stage.tied + stage.largest * (1 + overlaps))
    residual = 0
    if sharding.enable_gradient_compression:
        residual = (2 if sharding.compression_method == "bfloat16" else 4) * stage.trained
    return weights + gradients + moments + residual, 4 * (own if zero == 3 else stage.trained) + moments + residual


def _activations(settings: Settings, graph: GraphFootprint, footprint: Footprint, stages_left: int) -> int:
    """Under 1F1B a stage starts one micro-batch for each stage from itself to the last, before the first comes back."""
    live = graph.recomputing if settings.recompute_activations else graph.plain
    batch_size, whole = (
        footprint.samples_at(settings.batch_size),
        (settings.global_batch_size or 1) * footprint.together,
    )
    micro_batches = -(-whole // (batch_size * settings.data_parallel_size))
    accumulates = micro_batches > 1 and settings.deepspeed_zero.stage < 2  # later stages add up outside the graph
    peak = bytes_at(live.peak_when_accumulating if accumulates else live.peak, batch_size)
    return peak + (min(stages_left, micro_batches) - 1) * bytes_at([live.kept], batch_size)


def _for_writing_the_model(settings: Settings, footprint: Footprint) -> int:
    """The first rank has one whole tensor at a time. It receives a trained one, in parts, and maps a frozen one."""
    is_in_parts = settings.horizontal_parallel_size > 1 or settings.deepspeed_zero.stage == 3
    copies = 2 if is_in_parts else int(settings.pipeline_parallel_size > 1)
    return 4 * max(copies * footprint.largest_trained, footprint.largest_frozen)


def evaluation_activations(stage: StageFootprint, target: str, batch_size: int) -> int:
    """Returns the peak of live tensors in evaluation."""
    fused = stage.graphs.get(target) if target == "torch" else None
    return bytes_at(fused.forward_only if fused else stage.unfused_forward, batch_size)


def in_words(count: float) -> str:
    """Returns a number of bytes for a message. A GB is 2^30 bytes, as in `gpu_mem_limit_in_gb` and in SLURM."""
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / MB:,.0f} MB"
