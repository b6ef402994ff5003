"""Decides how a replica's share of each global batch is cut into micro-batches."""

from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import cut_micro_batches
from ortsweep.data.loader.regrouping import MicroBatch, Regrouping
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.program import Program
from ortsweep.objectives import objective_of
from ortsweep.objectives.two_passes import TwoPasses
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine

# What a run costs whatever its size, in tokens. A CPU reads all weights twice, and a GPU launches every kernel.
_COST_OF_A_RUN_ON_A_CPU, _COST_OF_A_RUN_ON_A_GPU = 48, 1024
_ENOUGH_TOKENS_ON_A_CPU, _FROM_WEIGHTS = 384, 2**26  # more at once take more memory, and no less time


def in_order(settings: Settings, mesh: Mesh, fixed_batch_size: int | None, together: int) -> list[MicroBatch]:
    """Returns the micro-batches of every update, for samples that all run at one length."""
    assert settings.global_batch_size and settings.batch_size, "resolved settings have both"
    per_replica = settings.global_batch_size // mesh.data.size * together
    own = cut_micro_batches(per_replica, settings.batch_size * together, fixed_batch_size)
    return [MicroBatch(positions + mesh.replica * per_replica, share) for positions, share in own]


def by_length(
    settings: Settings, mesh: Mesh, machine: Machine, program: Program, lengths: Lengths, is_unpadded: bool
) -> Regrouping:
    """Returns what plans each update's micro-batches, for texts whose padding is skipped."""
    largest, sharding = int(settings.batch_size or 0), settings.sharding
    # A smaller micro-batch would spare no token, or need CUDA graphs of its own, or send all gradients once more.
    has_one_size = is_unpadded or (machine.gpu and machine.executor == "torch") or settings.deepspeed_zero.stage > 1
    most_tokens = (
        _ENOUGH_TOKENS_ON_A_CPU if is_unpadded and _gains_nothing_from_size(settings, machine, program) else None
    )
    sizes = [largest] if has_one_size and not most_tokens else list(range(largest, 0, -1))
    cost = _COST_OF_A_RUN_ON_A_GPU if machine.gpu else _COST_OF_A_RUN_ON_A_CPU
    sums_exactly = sharding.auto_sync_gradients and not sharding.enable_gradient_compression
    return Regrouping(lengths, sizes, cost, mesh.replica, mesh.data.size, sums_exactly, program.together, most_tokens)


def _gains_nothing_from_size(settings: Settings, machine: Machine, program: Program) -> bool:
    """Whether the micro-batches are ours to choose, and a further one costs only the reading of the weights."""
    is_plain = machine.executor == "onnxruntime" and not (machine.gpu or program.narrow_type or program.narrow_forms)
    is_dearer = settings.deepspeed_zero.stage > 1 or isinstance(objective_of(program), TwoPasses)
    return bool(settings.fit_memory) and is_plain and not is_dearer and program.sizes["weights"] >= _FROM_WEIGHTS
