"""A sample of `make coverage`."""

from pathlib import Path

import pytest

from support import coverage
from support.architectures import ARCHITECTURES

SAMPLE = ["mistral", "gpt_oss", "mamba2", "lfm2", "t5", "wav2vec2", "dinov2", "PSPNet", "SpatialTransformer"]
SAMPLE += ["OutlookAttention", "DLRM", "SASRec", "SpectralNormGAN", "VQVAE", "GraphNetwork", "segformer"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_it_matches_autograd_under_both_executors_without_a_warning(workdir, caplog, name):
    assert coverage.largest_error(name) <= coverage.TOLERANCE
    assert [x.message for x in caplog.records if x.levelname == "WARNING" and x.name.startswith("ortsweep")] == []


@pytest.mark.slow
def test_a_model_with_empty_tensors_runs_unpadded(workdir):
    assert all(verdict.runs_unpadded for verdict in coverage.verdicts_of("phi3"))


def test_the_manual_lists_every_architecture():
    listed = (Path(__file__).parents[2] / "docs/architectures.md").read_text().partition(coverage.MARK)[2]
    assert set(ARCHITECTURES) - set(listed.replace(",", " ").split()) == set()
