import subprocess
import sys

import pytest

from support.workflow import ROOT

pytestmark = pytest.mark.slow


def test_a_short_soak():
    done = subprocess.run([sys.executable, ROOT / "benchmarks/soak.py", "--kills", "3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(words in done.stdout for words in ("3 kills all ended with the same bits", "while saving"))
