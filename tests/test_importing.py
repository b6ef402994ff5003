import sys

import pytest

from ortsweep.errors import UserError
from ortsweep.importing import find_source_file, import_function


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("models/net.py:make", "models/net.py"),
        ("top_net:make", "top_net.py"),
        ("nets_a.small:make", "nets_a/small.py"),
        ("nets_b.deep:make", "nets_b/deep/__init__.py"),
    ],
)
def test_the_file_that_is_found_is_the_one_that_is_imported(workdir, name, file):
    (workdir / file).parent.mkdir(parents=True, exist_ok=True)
    (workdir / file).write_text("def make():\n    return __file__\n")
    before = set(sys.modules)
    assert find_source_file(name).samefile(file)
    assert set(sys.modules) == before
    assert (workdir / file).samefile(import_function(name, "factory")())


@pytest.mark.parametrize("name", ["absent.py:make", "absent:make", "json.absent:make", "os.path.absent:make", "make"])
def test_a_missing_module_has_no_file(workdir, name):
    assert find_source_file(name) is None


def test_a_missing_function_names_the_setting(workdir):
    with pytest.raises(UserError, match=r"^factory: there is no 'dumbs'\. Did you mean 'dumps'"):
        import_function("json:dumbs", "factory")
