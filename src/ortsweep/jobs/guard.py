"""The guard rule: refuses a compiled model that differs from its original, on the hardware that will train it."""

import logging
from functools import partial
from pathlib import Path

import onnx
import torch

from ortsweep.capture.source import build_source, culprit_of
from ortsweep.config.settings import Settings
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.guard.limits import LARGE_BYTES, held_out_batch_size
from ortsweep.guard.mixing import Mixing
from ortsweep.guard.module_judge import ModuleJudge
from ortsweep.guard.padding import ignores_padding
from ortsweep.guard.verdict import Verdict, judge_program
from ortsweep.ir.exported import VERSION_KEY, read_metadata
from ortsweep.ir.program import EVAL_MODEL, Program
from ortsweep.jobs.options import export_options
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.onnxruntime.sessions import failing_as
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.runtime.torch.heap import returning_tensors_at_once
from ortsweep.store import products, records
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def guard(trial: Trial, threads: int = 1) -> Verdict | None:
    """Judges the trial's artifacts, and records the verdict. A mismatch raises UserError, unless it is allowed.

    Returns None if the layout is impossible, so that there is nothing to judge.
    """
    with products.verdict(trial).making():
        verdict = _accepted_verdict(trial, threads)
        records.write(trial.inputs.verdict, verdict._asdict() if verdict else {})
    return verdict


def _accepted_verdict(trial: Trial, threads: int) -> Verdict | None:
    verdict = None if Program.load(trial.inputs.artifacts).obstacle else judge(trial, trial.inputs.artifacts, threads)
    if verdict and verdict.difference:
        if not trial.settings.allow_mismatch:
            raise UserError(f"{verdict.difference} {verdict.cause} To train it as it is, set `allow_mismatch: true`.")
        logger.warning("%s It trains all the same, because of `allow_mismatch: true`.", verdict.difference)
    elif verdict and verdict.unchecked:
        logger.warning("The model's gradients are not checked, because %s.", verdict.unchecked)
    elif verdict:
        logger.info("The compiled model agrees with %s, to %.1g.", verdict.judge, verdict.largest_error)
    return verdict


def judge(trial: Trial, artifacts: Path, threads: int) -> Verdict:
    """Compares the program in `artifacts` with the trial's module, or for an ONNX file with its graph."""
    settings, shards, module = trial.settings, trial.inputs.data.train, None
    if not settings.model_path:
        options = export_options(trial)
        module = ModuleJudge(partial(build_source, options, Shards(shards)), culprit_of(options))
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
            verdict = verdict._replace(ignores_padding=ignores_padding(settings, artifacts, shards, threads))
            verdict = _with_mixing(verdict, settings, artifacts, shards, threads)
    if verdict.difference and module and not read_metadata(onnx.load(artifacts / EVAL_MODEL), VERSION_KEY):
        return verdict._replace(cause=f"An earlier release exported it. Delete {trial.inputs.model}, and run again.")
    return verdict


def _with_mixing(verdict: Verdict, settings: Settings, artifacts: Path, shards: Path, threads: int) -> Verdict:
    """The test of the padding has run texts together and apart. No model of transformers mixes only in evaluation."""
    mixing = Mixing(settings, artifacts, shards, threads)
    if not verdict.ignores_padding and mixing.in_training():
        logger.info("The samples of a micro-batch affect each other, so `batch_size` changes what is learnt.")
        verdict = verdict._replace(mixes_samples=True)
    if (verdict.mixes_samples or not settings.model.huggingface) and mixing.in_evaluation():
        program = Program.load(artifacts)
        size = program.fixed_batch_size or held_out_batch_size(program.sizes["activation_bytes"])
        logger.info("A sample's result depends on its batch, so every trial is evaluated in batches of %d.", size)
        verdict = verdict._replace(held_out_batch_size=size)
    return verdict


def _on_short_samples(
    settings: Settings, artifacts: Path, shards: Path, module: ModuleJudge | None, threads: int
) -> Verdict | None:
    """Only agreement counts. A module may take another branch for short samples, which training will never need."""
    program = Program.load(artifacts)
    if not (module and program.lengths and program.sizes["activation_bytes"] > LARGE_BYTES):
        return None
    try:
        verdict = judge_program(settings, artifacts, shards, module, threads, program.lengths.short[0])
    except UserError as error:
        verdict = Verdict("", 0, difference=str(error))
    if verdict.difference:
        logger.info("The comparison is repeated at the full length, since on short samples: %s", verdict.difference)
    return None if verdict.difference else verdict
