"""All of the guard's checks, in the order in which they run."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import torch

from ortsweep.capture.options import ExportOptions
from ortsweep.capture.source import build_source, culprit_of
from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, first_line
from ortsweep.guard.case import short_length
from ortsweep.guard.findings import Verdict
from ortsweep.guard.limits import LARGE_BYTES, held_out_batch_size, is_large
from ortsweep.guard.mixing import Mixing
from ortsweep.guard.module_judge import ModuleJudge
from ortsweep.guard.padding import judge_padding, uneven_texts
from ortsweep.guard.verdict import judge_program
from ortsweep.ir.exported import (
    BRANCHES_KEY,
    INDEPENDENCE_KEY,
    OF_OTHER_TEXTS,
    OF_PADDING,
    OWN_LOSS_KEY,
    SIZES_KEY,
    read_metadata,
)
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.objectives import objective_of
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.onnxruntime.sessions import failing_as
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.runtime.torch.heap import returning_tensors_at_once
from ortsweep.store.programs import load_program

logger = logging.getLogger(__name__)


def judge(
    settings: Settings,
    artifacts: Path,
    shards: Path,
    export: ExportOptions | None,
    threads: int,
    teacher: ExportOptions | None = None,
) -> Verdict:
    """Compares the program in `artifacts` with the module that was exported, or for an ONNX file with its graph."""
    module = _judge_of(export, shards, _judge_of(teacher, shards))
    torch.set_num_threads(threads)
    with (
        failing_as("The compiled model does not run", "Replace the operator named there, or freeze the weights before"),
        returning_tensors_at_once(),
        least_busy_gpus_first(settings),
        explaining_lack_of_memory("The comparison with the original", settings.gpu_mem_limit_in_gb),
    ):
        verdict = _in_one_comparison(settings, artifacts, shards, module, threads) if module else None
        verdict = verdict or _step_by_step(settings, artifacts, shards, module, threads)
    exported = onnx.load(artifacts / EVAL_MODEL)
    reads_the_data = module and any(read_metadata(exported, key) for key in (BRANCHES_KEY, SIZES_KEY))
    is_in_doubt = reads_the_data or verdict.difference or verdict.unchecked or verdict.held_out_batch_size
    return verdict._replace(is_of_this_data=True) if is_in_doubt else verdict


def _judge_of(export: ExportOptions | None, shards: Path, teacher: ModuleJudge | None = None) -> ModuleJudge | None:
    return ModuleJudge(partial(build_source, export, Shards(shards)), culprit_of(export), teacher) if export else None


def _in_one_comparison(
    settings: Settings, artifacts: Path, shards: Path, module: ModuleJudge, threads: int
) -> Verdict | None:
    """For a model whose miniature has shown that texts depend neither on each other nor on their padding.

    PyTorch then runs two short texts with padding, and the program runs them as it will train. Only agreement counts.
    """
    program, exported = load_program(artifacts), onnx.load(artifacts / EVAL_MODEL)
    independence, has_padding = (
        read_metadata(exported, INDEPENDENCE_KEY, []),
        program.lengths and program.lengths.padding,
    )
    if OF_OTHER_TEXTS not in independence or any(read_metadata(exported, key) for key in (BRANCHES_KEY, OWN_LOSS_KEY)):
        return None
    if not has_padding:
        return (
            None
            if objective_of(program).output_is_loss
            else _on_short_samples(settings, artifacts, shards, module, threads)
        )
    if OF_PADDING not in independence or not (
        case := uneven_texts(artifacts, program, Feed(Shards(shards), program.inputs))
    ):
        return None
    case = replace(case, is_unpadded=True)
    try:
        verdict = judge_program(settings, artifacts, shards, module, threads, given=case)
    except Exception as error:  # each executor has its own kinds
        verdict = Verdict("", 0, difference=first_line(error))
    if verdict.difference or verdict.unchecked:
        logger.info(
            "Each check is made by itself, since on two short texts: %s", verdict.difference or verdict.unchecked
        )
        return None
    return verdict._replace(ignores_padding=True, runs_unpadded=True)


def _step_by_step(
    settings: Settings, artifacts: Path, shards: Path, module: ModuleJudge | None, threads: int
) -> Verdict:
    verdict = _on_short_samples(settings, artifacts, shards, module, threads)
    verdict = verdict or judge_program(settings, artifacts, shards, module, threads)
    if verdict.difference and not settings.allow_mismatch:
        return verdict
    padding = judge_padding(settings, artifacts, shards, threads)
    verdict = verdict._replace(**padding._asdict()) if padding else verdict._replace(is_of_this_data=True)
    return _with_mixing(verdict, settings, artifacts, shards, threads)


def _with_mixing(verdict: Verdict, settings: Settings, artifacts: Path, shards: Path, threads: int) -> Verdict:
    """The test of the padding has run texts together and apart. No model of transformers mixes only in evaluation."""
    mixing = Mixing(settings, artifacts, shards, threads)
    if not verdict.ignores_padding and mixing.in_training():
        logger.info("The samples of a micro-batch affect each other, so `batch_size` changes what is learnt.")
        verdict = verdict._replace(mixes_samples=True)
    if (verdict.mixes_samples or not settings.model.huggingface) and mixing.in_evaluation():
        program = load_program(artifacts)
        size = program.fixed_batch_size or held_out_batch_size(program.sizes["activation_bytes"])
        logger.info("A sample's result depends on its batch, so every trial is evaluated in batches of %d.", size)
        verdict = verdict._replace(held_out_batch_size=size)
    return verdict


def _on_short_samples(
    settings: Settings, artifacts: Path, shards: Path, module: ModuleJudge | None, threads: int
) -> Verdict | None:
    """Only agreement counts. A module may take another branch for short samples, which training will never need."""
    program = load_program(artifacts)
    is_costly = program.sizes["activation_bytes"] > LARGE_BYTES or is_large(program.sizes["weights"])
    if not (module and (length := short_length(program)) and is_costly):
        return None
    try:
        verdict = judge_program(settings, artifacts, shards, module, threads, length)
    except UserError as error:
        verdict = Verdict("", 0, difference=str(error))
    if verdict.difference:
        logger.info("The comparison is repeated at the full length, since on short samples: %s", verdict.difference)
    return None if verdict.difference else verdict
