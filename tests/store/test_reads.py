"""Whatever a factory or a metric reads, a change in it is noticed, and nothing else is."""

import shutil
import sys
from pathlib import Path

import pytest

from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.export import export
from ortsweep.store import hashes, products, reads
from ortsweep.store.functions import digest_of_code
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


@pytest.mark.parametrize(
    "statement",
    [
        "open('scores.log', 'a').write('1')",
        "os.system(' '.join(['echo 1 >>', 'scores.log']))",
        "os.path.exists('last.npy') and os.remove('last.npy'); numpy.save('last.npy', numpy.random.rand(1))",
        "import PIL.Image; PIL.Image.new('L', (1, 1), os.urandom(1)[0]).save(f'plot.{\"png\"}')",
        "import tempfile, shutil; os.listdir(tempfile.mkdtemp(dir='widths'))",
        "import importlib.metadata, subprocess; importlib.metadata.version('numpy'); dict(os.environ)",
        "import shutil; os.symlink('x', 'a'); shutil.copy2('a', 'b', follow_symlinks=False); os.system('rm a b')",
    ],
)
def test_what_a_metric_writes_or_only_passes_on_is_no_change(monkeypatch, statement):
    monkeypatch.setenv("UNREAD", "1")
    write_function("outputs, labels", statement, "1")
    trials = [project.run({"metrics": {"mine": "mine.py:mine"}, "num_updates": updates}) for updates in (1, 2)]
    evaluate(trials[0])  # once more, if the first job took an output for a cache
    ids = hashes.metric_ids(trials[0].inputs)
    evaluate(trials[1])
    assert_ignores_the_rest(products.evaluation(trials[0]), monkeypatch)
    assert hashes.metric_ids(trials[0].inputs) == ids == {"mine_id": int(digest_of_code("mine", "mine.py:mine"), 16)}


def test_a_variable_is_read_from_a_copy_of_the_environment(monkeypatch):
    monkeypatch.setenv("WIDTH", "1")
    write_function("", "dict(os.environ)['WIDTH']", "torch.nn.Linear(5, 3)")
    export(trial := project.trial_of({"model": None, "model.factory": "mine.py:mine"}))
    change("$WIDTH", monkeypatch)
    assert products.exported_model(trial).fault() == "the variable WIDTH changed"


def test_a_metric_stands_in_a_moved_project_and_not_in_another_folder(workdir, monkeypatch):
    statement = f"import sklearn.metrics, own_part; open({str(workdir / '.hidden/width.txt')!r}).close()"
    write_function("outputs, labels", statement, "1")
    project.run(settings := {"metrics": {"mine": "mine.py:mine"}})
    monkeypatch.chdir(shutil.copytree(".", workdir / "one/level/down"))
    assert products.evaluation(project.trial_of(settings)).fault() is None
    shutil.copy("mine.py", "widths")
    assert products.evaluation(project.trial_of({"metrics": {"mine": "widths/mine.py:mine"}})).fault()
