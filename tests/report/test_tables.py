import math

import pytest

from ortsweep.report.tables import read_losses


@pytest.mark.parametrize("content", [None, "", "update,lo", "update,loss\n"])
def test_a_trial_that_has_not_made_an_update_has_no_losses(content, tmp_path):
    if content is not None:
        (tmp_path / "metrics.csv").write_text(content)
    assert read_losses(tmp_path).empty


def test_losses_are_exact_and_a_line_that_is_being_written_is_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text(f"update,loss,seconds\n1,{0.1 + 0.2},\n2,inf,1\n3,0.")
    assert read_losses(tmp_path).to_dict() == {1: 0.1 + 0.2, 2: math.inf}
