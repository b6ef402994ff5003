"""Adding an optimizer is adding one module to `optim/rules/`."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAM = f"""
import sys, pytest
sys.path.insert(0, {str(HERE.parents[1] / "src")!r})
import ortsweep.optim.rules
ortsweep.optim.rules.__path__.append({str(HERE / "added_rules")!r})
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_optimizers_that_are_one_module_each(tmp_path):
    """The config's types are made when it is imported, so the modules must be there before that."""
    arguments = [HERE / "with_added_rules.py", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
