"""The comparison of gradients with finite differences, which the artifacts rule makes."""

import numpy as np
import onnx
import pytest

from ortsweep.compiler.autodiff.verify import disagreeing_gradients
from support import project
from support.user_files import PATH, SETTINGS, parsed, random_weights

WEIGHT = random_weights(w=(6,))["w"]


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(1, []), (1.2, ["w"]), (0, ["w"]), (-1, ["w"]), (np.nan, ["w"]), ([1, 1, 1, 0, 0, 0], ["w"])],
)
def test_a_gradient_that_is_too_large_missing_or_partial_is_found(factor, expected):
    def loss_at(changed):
        return float(np.sin(changed.get("w", WEIGHT)).sum())

    gradient = np.cos(WEIGHT) * np.float32(factor)
    assert disagreeing_gradients(loss_at, {"w": WEIGHT}, {"w": gradient}) == expected


def test_a_step_function_beside_a_residual_connection_gets_a_warning_that_names_the_weight(workdir, caplog):
    project.write_data()
    rounded = "m = Mul(h, fine) r = Round(m) k = Div(r, fine)"
    body = f"<float fine = {{1e6}}> {{ h = MatMul(x, u) {rounded} s = Add(h, k) y = MatMul(s, v) }}"
    onnx.save(parsed(body, random_weights(u=(5, 4), v=(4, 3))), PATH)
    project.prepare(SETTINGS)
    (warning,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert warning.startswith("The gradients of u disagree with finite differences")
