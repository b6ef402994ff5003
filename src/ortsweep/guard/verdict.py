"""Runs the comparisons, and puts a mismatch into words: where it is, its likely cause, and the way out."""

import itertools
import math
from functools import partial
from pathlib import Path

import onnx

from ortsweep import stages
from ortsweep.config.settings import Settings
from ortsweep.config.values import show
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import list_some
from ortsweep.guard.case import LOSS, OUTPUT, Case, Results, large_batches, sample_batches
from ortsweep.guard.comparison import FLOAT32, Comparison, Pass, Precision, compare, precision_of
from ortsweep.guard.compiled import Compiled
from ortsweep.guard.findings import Verdict
from ortsweep.guard.graph_judge import GraphJudge
from ortsweep.guard.locating import first_differing_module
from ortsweep.guard.module_judge import ModuleJudge
from ortsweep.ir.exported import BRANCHES_KEY, SIZES_KEY, read_metadata
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.ir.stored_tensors import EIGHT_BITS
from ortsweep.store.programs import load_program

_BATCHES_IF_VALUES_ARE_READ = 8  # so that an `if` on the data has a chance to go the other way

_TRACE_CAUSE = (
    "The likely cause is code that the export cannot follow: an `if` or a loop that depends on the data or on the "
    "batch size, `.item()`, NumPy, or a write into a view of a tensor. Write it with torch's operators and "
    "`torch.where`."
)
_LOSS_CAUSE = (
    "The likely cause is code that a trace cannot follow: a hook on a tensor, an `if` on a size, or a write into a "
    "view. Write it with torch's operators, `torch.where` and `detach()`."
)
_CHOICE_CAUSE = (
    "The graph holds only what it does for the first samples. Keep the value a tensor, and choose with `torch.where`."
)
_BACKWARD_CAUSE = (
    "The forward pass agrees, so the likely cause is a gradient that the export cannot see: a hook on a tensor, a "
    "weight or a module, or a write through `.data` or under `no_grad`. Write it with `detach()`, or as an "
    "autograd.Function."
)


def judge_program(
    settings: Settings,
    artifacts: Path,
    shards: Path,
    module: ModuleJudge | None,
    threads: int,
    length: int | None = None,
    given: Case | None = None,
) -> Verdict:
    """Compares the compiled model in both modes with `module`, or without one with autograd through its graph.

    With `length`, the texts are shortened to it. A `given` case takes the place of the usual ones.
    """
    program, compiled = load_program(artifacts), Compiled(settings, threads)
    judge = module or GraphJudge(threads)
    unchecked = None if module else GraphJudge.obstacle(artifacts, program)
    precision = precision_of(program.narrow_type, settings.allow_tf32)
    exported = onnx.load(artifacts / EVAL_MODEL)
    reads_values, reads_sizes = (module and read_metadata(exported, key) for key in (BRANCHES_KEY, SIZES_KEY))
    feed, largest = Feed(Shards(shards), program.inputs), 0.0
    batches = (
        iter(()) if given else sample_batches(feed, program, _BATCHES_IF_VALUES_ARE_READ if reads_values else 1, length)
    )
    batches = itertools.chain(batches, large_batches(feed, program) if reads_sizes and not length else ())
    for case in [given] if given else (Case(artifacts, program, batch, length=length) for batch in batches):
        found = compare(*_counted(0, judge.evaluation_pass, compiled.evaluation_pass), case, FLOAT32)
        largest = max(largest, found.largest_error)
        if found.mismatches:
            return Verdict(judge.description, largest, *_explain_evaluation(found, module, threads))
        if unchecked:
            continue
        found = compare(*_counted(2, judge.training_pass, compiled.training_pass), case, precision)
        if program.narrow_type == "float16" and math.isinf(found.largest_error):
            return Verdict(judge.description, largest, unchecked="they overflow float16. Set `use_bfloat16: true`")
        largest = max(largest, found.largest_error)
        if found.mismatches:
            cause = _cause_in_training(found, module, compiled, precision, threads)
            return Verdict(judge.description, largest, _what_differs(found, judge.description), cause)
    if module and settings.model.factory and (place := module.frozen_choice(case)):
        difference = f"{place} reads a tensor into Python, and for other values the model computes something else."
        return Verdict(judge.description, largest, difference, _CHOICE_CAUSE)
    return Verdict(judge.description, largest, unchecked=unchecked)


def _counted(first: int, judge: Pass, judged: Pass) -> tuple[Pass, Pass]:
    """Each of the four passes moves the console's bar."""

    def run(number: int, side: Pass, case: Case) -> Results:
        stages.reached(number, 4)
        return side(case)

    return partial(run, first, judge), partial(run, first + 1, judged)


def _by(comparison: Comparison, name: str) -> str:
    error = comparison.errors[name]
    if not math.isfinite(error):
        return "(not finite, or of another shape)"
    return f"(by {100 * error:.2g}%)" if error < 0.995 else "(altogether)"


def _explain_evaluation(found: Comparison, module: ModuleJudge | None, threads: int) -> tuple[str, str]:
    if module and compare(module.evaluation_pass, GraphJudge(threads).evaluation_pass, found.case, FLOAT32).mismatches:
        place = first_differing_module(module, found.case)
        where = f", first in or just before {place}" if place else ""
        return f"In evaluation mode, the output differs from PyTorch's {_by(found, OUTPUT)}{where}.", _TRACE_CAUSE
    return (
        f"In a default ONNX Runtime session, the output of `model.onnx` differs {_by(found, OUTPUT)} from that in a "
        "session without graph optimizations.",
        "The cause is one of those optimizations. Open the trained model with `ORT_DISABLE_ALL`, and please report it.",
    )


def _what_differs(found: Comparison, judge: str) -> str:
    """The first wrong gradient is the one nearest to the loss, since all before it inherit the fault."""
    program = found.case.program
    backward_order = dict.fromkeys(name for stage in reversed(program.stages) for name in stage.trained)
    gradients = [name for name in backward_order if name in found.mismatches]
    state = [name for name in program.state if name in found.mismatches]
    lost = [name for name in found.mismatches if name != LOSS and name not in program.shapes]
    parts = [f"the loss {_by(found, LOSS)}"] * (LOSS in found.mismatches)
    parts += [f"the buffer '{name}' {_by(found, name)}" for name in state[:1]]
    parts += [f"the gradient of '{name}' {_by(found, name)}" for name in gradients[:1]]
    parts += [f"those of {list_some(gradients[1:], 3)}"] * (len(gradients) > 1)
    parts += [f"{list_some(lost, 3)}, which would get no gradient"] * bool(lost)
    return f"In training, the compiled model differs from {judge} in: {'; '.join(parts)}."


def _cause_in_training(
    found: Comparison, module: ModuleJudge | None, compiled: Compiled, precision: Precision, threads: int
) -> str:
    case, graph = found.case, GraphJudge(threads, calls_the_loss=False)
    has_function = case.program.loss_form and not GraphJudge.obstacle(case.artifacts, case.program)
    if has_function and compare(GraphJudge(threads).training_pass, graph.training_pass, case, FLOAT32).mismatches:
        return f"The graph of {show('loss', case.program.loss)} differs from the function. {_LOSS_CAUSE}"
    if module and (
        GraphJudge.obstacle(case.artifacts, case.program)
        or not compare(graph.training_pass, compiled.training_pass, case, precision).mismatches
    ):
        is_forward = LOSS in found.mismatches or not case.program.state.keys().isdisjoint(found.mismatches)
        return _TRACE_CAUSE if is_forward else _BACKWARD_CAUSE
    others = ["the other `executor`"]
    others += ["no `use_mixed_precision`"] * bool(case.program.narrow_type)
    others += ["no `model.quantization: fp8`"] * (EIGHT_BITS in case.program.narrow_forms.values())
    others += ["a layout without tensor or pipeline parallelism"] * case.program.is_partitioned
    return (
        f"The cause lies in the gradient graph or its kernels, as run by {compiled.description}. "
        f"Try {' or '.join(others)}, and please report it."
    )
