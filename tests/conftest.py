import logging
import sys

import pytest


@pytest.fixture
def workdir(tmp_path, monkeypatch, caplog):
    """An empty working directory, from which the paths in a config start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.INFO, "ortsweep")
    return tmp_path
