import functools

import pytest

from support.editable import Project
from support.forked import run


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Gives a project that has run once, in an empty folder. Nothing may change it."""

    @functools.cache
    def project_of(edited=(), **options):
        project = Project(tmp_path_factory.mktemp("fresh"), versions=dict.fromkeys(edited, 1), **options).write()
        run(project.folder)
        return project

    return project_of


@pytest.fixture
def ran(fresh, tmp_path):
    """Gives a copy of such a project."""
    return lambda **options: fresh(**options).copy(tmp_path / "project")
