import logging

import pytest

from support import project


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        project.write_data(project.tokens)
    return folder


@pytest.fixture
def transformer(shared_folder, monkeypatch, caplog):
    """One working directory for all tests, so that they share artifacts and the runs that they compare with."""
    monkeypatch.chdir(shared_folder)
    caplog.set_level(logging.INFO, "ortsweep")
