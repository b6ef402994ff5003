"""The `program.json` of a model that does not exist, for tests of what is done with a prediction."""

import json
from dataclasses import asdict

from ortsweep.memory.footprint import GraphFootprint, LiveTensors, StageFootprint


def program_of(weights, stages=1, ranks=1, per_sample=0):
    """All weights train. Recomputation leaves a tenth of the activations, which `per_sample` gives in bytes."""
    share = weights // stages // ranks
    plain, recomputing = (LiveTensors([(0, each)], [(0, each)], (0, each)) for each in (per_sample, per_sample // 10))
    graphs = dict.fromkeys(("native", "cpu", "cuda", "torch"), GraphFootprint(0, 0, 0, 0, [], plain, recomputing))
    stage = StageFootprint(share, 0, share // 100, 0, graphs)
    sizes = {"weights": weights, "largest_share": share, "activation_bytes": per_sample}
    return {
        "format_version": 3,
        "key": "",
        "sizes": sizes,
        "fixed_batch_size": None,
        "footprints": stages * [asdict(stage)],
    }


def write_program(trial, program):
    trial.inputs.artifacts.mkdir(parents=True, exist_ok=True)
    (trial.inputs.artifacts / "program.json").write_text(json.dumps(program))
    return trial
