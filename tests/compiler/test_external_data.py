from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortsweep.compiler.frontend.load import load_model
from ortsweep.errors import UserError
from ortsweep.ir.reading import read_model

VALUES = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def folders(workdir):
    Path("model/sub").mkdir(parents=True)
    for name in ("outside.bin", "model/sub/inside.bin"):
        VALUES.tofile(name)
    Path("model/in.link").symlink_to("sub/inside.bin")
    Path("model/out.link").symlink_to("../outside.bin")
    Path("model/up").symlink_to("..")


def saved(location, place="initializer", **further):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **further}.items():
        tensor.external_data.add(key=key, value=value)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y])
    if place == "initializer":
        graph.initializer.append(tensor)
    elif place == "constant":
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(3)), [3]))
    path = Path("model/m.onnx")
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]).SerializeToString())
    return path


@pytest.mark.parametrize("location", ["sub/inside.bin", "in.link"])
def test_data_within_the_folder_is_loaded(location):
    np.testing.assert_array_equal(numpy_helper.to_array(read_model(saved(location)).graph.initializer[0]), VALUES)


@pytest.mark.parametrize("place", ["initializer", "constant", "sparse"])
@pytest.mark.parametrize("location", ["../outside.bin", "sub/../../outside.bin", "out.link", "up/outside.bin", None])
def test_data_outside_the_folder_is_refused(location, place):
    with pytest.raises(UserError, match="leads outside the model's folder"):
        load_model(saved(location or str(Path("outside.bin").resolve()), place))


@pytest.mark.parametrize("entries", [{"location": "absent"}, {"location": "in.link", "length": str(2**40)}])
def test_data_that_is_not_there_is_explained(entries):
    with pytest.raises(UserError, match="cannot be read as an ONNX model"):
        load_model(saved(**entries))
