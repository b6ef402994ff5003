from unittest import mock

import pytest
import torch

from ortsweep.errors import OutOfGpuMemory, OutOfMemory
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.slurm.geometry import for_evaluation
from ortsweep.slurm.site import Site
from ortsweep.store.attempts import SLURM_ON_MEMORY, attempts_of
from ortsweep.training.learner import Learner
from support import project

ARENA = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 4294967296"


@pytest.mark.parametrize(
    ("message", "uses_gpu", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True, OutOfGpuMemory),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True, OutOfGpuMemory),
        ("CUDA error: out of memory", False, OutOfGpuMemory),
        ("Available memory of 0 is smaller than requested bytes of 256", True, OutOfGpuMemory),
        (ARENA, True, OutOfGpuMemory),
        (ARENA, False, OutOfMemory),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", True, OutOfMemory),
    ],
)
def test_only_a_full_host_makes_the_next_job_ask_for_more(message, uses_gpu, kind, workdir, monkeypatch):
    def fail(learner, update):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: uses_gpu)
        raise RuntimeError(message)

    project.write_data()
    monkeypatch.setattr(Learner, "compute_gradients", fail)
    with pytest.raises(kind, match="Lower `batch_size`") as raised:
        train(trial := project.prepare())
    assert attempts_of(trial.paths)[0].ran_out_of_memory() == (kind is OutOfMemory)
    assert ("GPU memory" in str(raised.value)) == (kind is OutOfGpuMemory)
    assert not SLURM_ON_MEMORY.search(str(raised.value))


@pytest.mark.parametrize(("message", "growth"), [("CUDA out of memory", 1), ("bad_alloc", 2)])
def test_and_so_for_an_evaluation(message, growth, workdir, monkeypatch):
    project.write_data()
    train(trial := project.prepare())
    monkeypatch.setattr("ortsweep.jobs.evaluate._measure", mock.Mock(side_effect=RuntimeError(message)))
    with pytest.raises((OutOfGpuMemory, OutOfMemory)):
        evaluate(trial)
    site = Site(cpus_per_node=8, memory_mb_per_node=64000, gpus_per_node=1)
    first, second = (for_evaluation(site, trial, attempt)["mem_mb"] for attempt in (1, 2))
    assert second == growth * first
