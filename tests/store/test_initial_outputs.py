"""Trials that start together share the work on the reference's scores, and a killed one keeps its part."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ortsweep.store.initial_outputs import InitialOutputs
from ortsweep.store.paths import digests_in
from support import project

pytestmark = pytest.mark.usefixtures("workdir")

SAMPLES = np.arange(100)


@pytest.fixture
def complete():
    project.write_shards("train", x=SAMPLES)
    inputs = SimpleNamespace(output_dir=Path("results"), data=SimpleNamespace(digests=digests_in(Path("results"))))
    program = SimpleNamespace(inputs=[], hashes={"model": "a"}, together=2)
    store = InitialOutputs(inputs, program, Path("train"), len(SAMPLES), None)
    return lambda compute: store.complete(SAMPLES, compute, lambda: None, True, lambda value: value)


def test_two_trials_compute_each_sample_once_and_both_get_all(complete):
    both_have_begun, computed = threading.Barrier(2, timeout=30), {}

    def compute(samples):
        if not (own := computed.setdefault(threading.get_ident(), [])):
            both_have_begun.wait()
        own.extend(samples.tolist())
        return -samples

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(complete, [compute, compute]))
    assert sorted(sample for own in computed.values() for sample in own) == SAMPLES.tolist()
    assert [each.tolist() for each in found] == [(-SAMPLES).tolist()] * 2


def test_a_trial_that_fails_keeps_the_runs_that_it_has_finished(complete):
    def until_the_middle(samples):
        if samples[0] > 50:
            raise project.Crash
        return np.ones(len(samples))

    with pytest.raises(project.Crash):
        complete(until_the_middle)
    assert complete(lambda samples: np.zeros(len(samples))).tolist() == [1] * 64 + [0] * 36
