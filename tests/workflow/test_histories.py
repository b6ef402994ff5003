"""A few of the random histories that `make soak` plays."""

import pytest

from support.histories import play


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_history_ends_as_a_fresh_run_does(seed):
    play(seed)
