import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ortsweep.compiler import infer, single_nodes
from ortsweep.compiler.infer import infer_facts
from ortsweep.ir.dims import BATCH, Dim
from ortsweep.ir.edit import blank


def graph(body, inputs="float[n, 6] x", **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (float y) {{{body}}}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def facts_of(model, shape=(6,)):
    return infer_facts(model, [{"x": blank((size, *shape))} for size in (2, 3)])


@pytest.fixture
def runs(monkeypatch):
    """The number of elements of each tensor that ONNX Runtime computes."""
    sizes = []

    def counted(*arguments):
        results = single_nodes.run_nodes(*arguments)
        sizes.extend(map(np.size, results))
        return results

    monkeypatch.setattr(infer, "run_nodes", counted)
    return sizes


def test_a_context_of_a_million_tokens_computes_neither_activations_nor_its_mask(runs):
    body = """
        length = Shape<start=1, end=2>(x)
        square = Concat<axis=0>(length, length)
        ones = ConstantOfShape<value=float[1] {1}>(square)
        mask = Trilu<upper=0>(ones)
        turned = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(x, turned)
        y = Mul(scores, mask)
    """
    facts = facts_of(graph(body), (10**6, 64))
    assert facts["y"].shape == (BATCH, 10**6, 10**6) and not facts["y"].is_constant
    assert facts["mask"].is_constant and max(runs) == 2


def test_a_large_constant_is_computed_when_asked_for_and_its_small_part_at_once():
    body = "mask = Trilu<upper=0>(ones) row = Gather(mask, two) start = Slice(row, zero, six) y = Mul(x, start)"
    facts = facts_of(graph(body, ones=np.ones((99, 99), np.float32), two=2, zero=[0], six=[6]))
    np.testing.assert_array_equal(facts["mask"].value, np.tri(99))
    assert facts["start"].value.tolist() == [1, 1, 1, 0, 0, 0]


def test_large_constants_of_one_shape_are_not_taken_for_each_other():
    body = "a = ReduceMax<keepdims=0>(one) b = ReduceMax<keepdims=0>(two) y = Mul(x, b)"
    facts = facts_of(graph(body, one=np.ones(9999, np.float32), two=np.full(9999, 2, np.float32)))
    assert (facts["a"].value, facts["b"].value) == (1, 2)


def test_what_depends_on_the_batch_size_is_constant_only_where_that_cancels():
    body = "all = Size(x) n = Shape<end=1>(x) each = Div(all, n) y = Reshape(x, flat)"
    facts = facts_of(graph(body, flat=[-1, 2]))
    assert not facts["all"].is_constant and facts["each"].value.tolist() == [6]
    assert facts["y"].shape == (Dim.of_batch(3), 2)


def test_repeated_layers_are_computed_once(runs):
    layers = " ".join(f"s{i} = Shape<start=1>(x) t{i} = Add(s{i}, s{i})" for i in range(50))
    assert facts_of(graph(f"{layers} y = Identity(x)"))["t49"].value.tolist() == [12]
    assert runs == [1]


@pytest.mark.parametrize(
    ("body", "initializers", "message"),
    [
        ("y = Reshape(x, shape)", {"shape": [2, 5]}, "cannot be reshaped"),
        ("y = MatMul(x, w)", {"w": np.ones((5, 2), np.float32)}, "Incompatible dimensions"),
        ("y = Gather<axis=1>(x, places)", {"places": [0, 6]}, "index 6, which is out of bounds for 6"),
        ("y = Add(x, absent)", {}, "reads 'absent'"),
    ],
)
def test_a_graph_that_could_not_run_is_refused(body, initializers, message):
    with pytest.raises(Exception, match=message):
        facts_of(graph(body, **initializers))
