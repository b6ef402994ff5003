"""Whatever a factory or a metric reads, a change in it is noticed, and nothing else is."""

import sys
from pathlib import Path

import pytest

from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.export import export
from ortsweep.store import products, reads
from support import project

PACKAGES = "env/site-packages"
SOURCES = {
    "width.txt": "1",
    "own_part.py": "import own_piece",
    "own_piece.py": "WIDTH = 1",
    "widths/1": "",
    f"{PACKAGES}/their_part/__init__.py": "import os, their_piece\nos.getenv('THEIR_WIDTH')",
    f"{PACKAGES}/their_piece.py": "WIDTH = 1",
    f"{PACKAGES}/unused.py": "WIDTH = 1",
    "../.hidden/width.txt": "1",
}
CASES = {
    "a module's module": ("import own_part", "own_piece.py", "own_piece.py"),
    "a file": ("numpy.loadtxt('width' + '.txt'[:9])", "width.txt", "width.txt"),
    "a file that another program reads": ("os.system(' '.join(['cat', 'width.txt']))", "width.txt", "width.txt"),
    "a hidden cache": ("numpy.loadtxt(os.path.join('..', '.hidden/width.txt'))", *2 * ["../.hidden/width.txt"]),
    "a file that was absent": ("pathlib.Path('new').exists()", "new", "the presence of new"),
    "a folder": ("glob.glob('widths/*')", "widths/2", "the list of files in widths"),
    "a variable": ("os.environ.get('WIDTH')", "$WIDTH", "the variable WIDTH"),
    "a package": ("import their_part", f"{PACKAGES}/their_part/__init__.py", "the package their_part"),
    "a package's package": ("import their_part", f"{PACKAGES}/their_piece.py", "the package their_piece.py"),
    "a package's variable": ("import their_part", "$THEIR_WIDTH", "the variable THEIR_WIDTH"),
}


@pytest.fixture(autouse=True)
def sources(workdir, monkeypatch):
    (workdir / "project").mkdir()
    monkeypatch.chdir("project")
    for name, text in SOURCES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path(PACKAGES).absolute())
    project.write_data()
    yield
    for name in [name for name in sys.modules if name.startswith(("own_p", "their_p"))]:
        del sys.modules[name]


def change(what, monkeypatch):
    if what.startswith("$"):
        monkeypatch.setenv(what[1:], "2")
    else:
        with Path(what).open("a") as stream:
            stream.write("\n")
    reads._of_package.cache_clear()  # as in the next run


def write_function(signature, statement, result):
    imports = "import glob, numpy, os, pathlib, torch"
    Path("mine.py").write_text(f"{imports}\ndef mine({signature}):\n    {statement}\n    return {result}\n")


def assert_ignores_the_rest(product, monkeypatch):
    for other in ("$UNREAD", "$TERM", "unread.txt", f"{PACKAGES}/unused.py"):
        change(other, monkeypatch)
    assert product.fault() is None


@pytest.mark.parametrize(("statement", "changed", "said"), CASES.values(), ids=CASES)
def test_what_a_factory_reads(monkeypatch, statement, changed, said):
    write_function("", f"{statement}; os.getenv('TERM')", "torch.nn.Linear(5, 3)")
    export(trial := project.trial_of({"model": None, "model.factory": "mine.py:mine"}))
    assert_ignores_the_rest(product := products.exported_model(trial), monkeypatch)
    change(changed, monkeypatch)
    assert product.fault() == f"{said} changed"


def test_what_a_metric_reads(monkeypatch):
    write_function("outputs, labels", "; ".join(statement for statement, *_ in CASES.values()), "1")
    trial = project.run({"metrics": {"mine": "mine.py:mine"}, "evaluation_period": 2})
    assert_ignores_the_rest(product := products.evaluation(trial), monkeypatch)
    for _, changed, _ in CASES.values():
        change(changed, monkeypatch)
        assert product.fault() == "the metric mine changed", changed
        evaluate(trial)
        assert (product.fault(), products.training(trial).fault()) == (None, None)
    next(Path("results/metric_reads").glob("*/*.json")).unlink()
    assert product.fault()


def test_a_cache_that_a_factory_keeps(monkeypatch):
    write_function(
        "", "os.path.exists('cache') or torch.save(1, 'cache'); torch.load('cache')", "torch.nn.Linear(5, 3)"
    )
    export(trial := project.trial_of({"model": None, "model.factory": "mine.py:mine"}))
    assert_ignores_the_rest(product := products.exported_model(trial), monkeypatch)
    change("cache", monkeypatch)
    assert product.fault() == "cache changed"


def test_a_job_with_other_variables_than_snakemake_is_judged_by_snakemakes(monkeypatch):
    monkeypatch.setenv("ORTSWEEP_SURROUNDINGS", "")
    write_function("", "os.environ['WIDTH']", "torch.nn.Linear(5, 3)")
    reads.fix_surroundings(["export WIDTH=1"])
    with monkeypatch.context() as in_job:
        in_job.setenv("WIDTH", "1")
        export(trial := project.trial_of({"model": None, "model.factory": "mine.py:mine"}))
    reads.fix_surroundings(["export WIDTH=1"])
    assert products.exported_model(trial).fault() is None
    reads.fix_surroundings(["export WIDTH=2"])
    assert products.exported_model(trial).fault() == "the site's setup changed"
