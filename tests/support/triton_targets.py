"""Triton's launches without a GPU: each compiles its kernel for a named card, and runs nothing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def compiling_for(capability):
    """Gives a list that gains each launch's compiled kernel, which is an earlier one if nothing new was compiled."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # under which Triton remembers what it has compiled
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = [], JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    with mock.patch.object(driver, "_active", card), mock.patch.object(JITFunction, "run", compile_only):
        yield kernels
