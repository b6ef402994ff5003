"""All of the guard's checks, in the order in which they run."""

import logging
from functools import partial
from pathlib import Path

import onnx
import torch

from ortsweep.capture.options import ExportOptions
from ortsweep.capture.source import build_source, culprit_of
from ortsweep.config.settings import Settings
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.guard.case import short_length
from ortsweep.guard.findings import Verdict
from ortsweep.guard.limits import LARGE_BYTES, held_out_batch_size
from ortsweep.guard.mixing import Mixing
from ortsweep.guard.module_judge import ModuleJudge
from ortsweep.guard.padding import judge_padding
from ortsweep.guard.verdict import judge_program
from ortsweep.ir.exported import BRANCHES_KEY, SIZES_KEY, read_metadata
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.onnxruntime.sessions import failing_as
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.runtime.torch.heap import returning_tensors_at_once
from ortsweep.store.programs import load_program

logger = logging.getLogger(__name__)


def judge(settings: Settings, artifacts: Path, shards: Path, export: ExportOptions | None, threads: int) -> Verdict:
    """Compares the program in `artifacts` with the module that was exported, or for an ONNX file with its graph."""
    module = ModuleJudge(partial(build_source, export, Shards(shards)), culprit_of(export)) if export else None
    torch.set_num_threads(threads)
    with (
        failing_as("The compiled model does not run", "Replace the operator named there, or freeze the weights before"),
        returning_tensors_at_once(),
        least_busy_gpus_first(settings),
        explaining_lack_of_memory("The comparison with the original", settings.gpu_mem_limit_in_gb),
    ):
        verdict = _on_short_samples(settings, artifacts, shards, module, threads)
        verdict = verdict or judge_program(settings, artifacts, shards, module, threads)
        if settings.allow_mismatch or not verdict.difference:
            padding = judge_padding(settings, artifacts, shards, threads)
            verdict = verdict._replace(**padding._asdict()) if padding else verdict._replace(is_of_this_data=True)
            verdict = _with_mixing(verdict, settings, artifacts, shards, threads)
    exported = onnx.load(artifacts / EVAL_MODEL)
    reads_the_data = module and any(read_metadata(exported, key) for key in (BRANCHES_KEY, SIZES_KEY))
    is_in_doubt = reads_the_data or verdict.difference or verdict.unchecked or verdict.held_out_batch_size
    return verdict._replace(is_of_this_data=True) if is_in_doubt else verdict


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
    if not (module and (length := short_length(program)) and program.sizes["activation_bytes"] > LARGE_BYTES):
        return None
    try:
        verdict = judge_program(settings, artifacts, shards, module, threads, length)
    except UserError as error:
        verdict = Verdict("", 0, difference=str(error))
    if verdict.difference:
        logger.info("The comparison is repeated at the full length, since on short samples: %s", verdict.difference)
    return None if verdict.difference else verdict
