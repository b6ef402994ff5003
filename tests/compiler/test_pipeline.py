from pathlib import Path

import onnx

from ortsweep.compiler.compiling import COMPILING
from ortsweep.compiler.dumping import DUMP_VARIABLE
from ortsweep.compiler.pipeline import FITTING
from support import project


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_each_graph_is_dumped_after_the_passes_that_change_it(workdir, monkeypatch):
    project.write_data()
    monkeypatch.setenv(DUMP_VARIABLE, "graphs")
    artifacts = project.prepare().inputs.artifacts
    folder = Path("graphs", artifacts.name)
    dumped = {path.stem.partition("_")[2]: path for path in folder.iterdir()}

    assert {path.name.partition(".")[0] for path in dumped.values()} < {
        f"{number:02}_{each.__name__}" for number, each in enumerate([*FITTING, *COMPILING], 1)
    }
    assert "LogSoftmax" in operators(dumped["add_loss.forward"]) - operators(dumped["load.forward"])
    assert "ReluGrad" in operators(dumped["build_gradients.gradients"])
    assert not [name for name in dumped if name.startswith(("check_gradients", "split_tensors"))]
    assert onnx.load(max(folder.glob("*.stage0.onnx"))) == onnx.load(artifacts / "graphs/gradients_stage0.onnx")
