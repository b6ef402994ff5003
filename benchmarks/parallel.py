"""Parallel layouts on one machine: speed beside PyTorch's DDP, peak memory per rank, and what compression saves."""

import argparse
import contextlib
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import yaml
from contenders import MODELS, learner_for, prepare, pytorch_update, trial_for, update_of
from turns import PROCESSES

RANKS = {"one rank": 1, "two ranks": 2, "two ranks, overlap": 2, "two ranks, ZeRO-1": 2, "DDP": 2}
ROUNDS = 11
UPDATES_IN_A_TURN = {"gpt": 10, "minilm": 2}
# The data, tensor and pipeline parallel sizes, and the ZeRO stage. The others are compared with the first.
MEMORY_LAYOUTS = [(1, 1, 1, 0), (2, 1, 1, 0), *((dp, 1, 1, zero) for zero in (1, 2, 3) for dp in (2, 4))]
MEMORY_LAYOUTS += [(1, 2, 1, 0), (1, 1, 2, 0), (2, 2, 2, 1), (2, 2, 2, 3)]


def layout(dp: int = 1, tp: int = 1, pp: int = 1, zero: int = 0, **sharding: Any) -> dict[str, Any]:
    sizes = {"data_parallel_size": dp, "horizontal_parallel_size": tp, "pipeline_parallel_size": pp}
    return sizes | {"deepspeed_zero": {"stage": zero}, "sharding": {"communication_backend": "gloo", **sharding}}


def in_new_process(function: Any, *arguments: Any, **settings: Any) -> None:
    process = PROCESSES.Process(target=function, args=arguments, kwargs=settings)
    process.start()
    process.join()
    assert process.exitcode == 0


def be_rank(name: str, contender: str, rank: int, folder: Path, parent: Connection) -> None:
    import torch

    from ortsweep.parallel import Seat, join
    from ortsweep.parallel.mesh import Mesh

    size = RANKS[contender]
    if contender == "DDP":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        update = pytorch_update(name, 1, distributed=True)
    else:
        settings = layout(size, zero=int("ZeRO" in contender), overlap="overlap" in contender)
        trial = trial_for(name, global_batch_size=2 * MODELS[name][3], **settings)
        update = update_of(learner_for(trial, 1, mesh=Mesh(join("gloo", Seat(rank, size, folder)), size)))
    number = 0
    while parent.recv():
        times = []
        for _ in range(1 + UPDATES_IN_A_TURN[name]):
            number, start = number + 1, time.perf_counter()
            update(number)
            times.append(time.perf_counter() - start)
        parent.send(statistics.median(times[1:]))  # the first brings the ranks into step


def speed() -> None:
    """Every rank has one thread, and every contender the same global batch."""
    for name in UPDATES_IN_A_TURN:
        in_new_process(prepare, name, 1)
        groups: dict[str, list[Connection]] = {}
        for contender, size in RANKS.items():
            folder = Path(tempfile.mkdtemp(dir=".")).resolve()
            for rank in range(size):
                ours, theirs = PROCESSES.Pipe()
                PROCESSES.Process(target=be_rank, args=(name, contender, rank, folder, theirs)).start()
                theirs.close()
                groups.setdefault(contender, []).append(ours)

        def turn(ranks: list[Connection]) -> float:
            for rank in ranks:
                rank.send(True)
            return max(rank.recv() for rank in ranks)

        times = [{contender: turn(ranks) for contender, ranks in groups.items()} for _ in range(1 + ROUNDS)][1:]
        for contender, ranks in groups.items():
            for rank in ranks:
                rank.send(False)
            ratios = (statistics.median(t[other] / t[contender] for t in times) for other in ("one rank", "DDP"))
            milliseconds = 1e3 * statistics.median(each[contender] for each in times)
            print(f"{name:7} {contender:19} {milliseconds:7.1f} ms  " + "{:.2f}x one rank  {:.2f}x DDP".format(*ratios))


def run(trial: Any) -> None:
    from ortsweep.jobs.evaluate import evaluate
    from ortsweep.jobs.train import train

    train(trial, trial.settings.ranks)
    evaluate(trial)


def record(trial: Any, name: str) -> dict[str, Any]:
    return json.loads((trial.folder / name).read_text())


def memory(layouts: Sequence[tuple[int, int, int, int]] = MEMORY_LAYOUTS) -> None:
    """What a large GPT adds to the peak that a tiny one has under the same layout."""
    added = []
    for dp, tp, pp, zero in layouts:
        peaks = []
        for width in (16, 1024):
            model = MODELS["gpt"][0] | {"args": {"width": width, "layers": 8}}
            settings = {"model": model, "batch_size": 1, "num_updates": 3, "is_perf_test": True}
            settings |= {"training_optimizer_name": "Lamb"} | layout(dp, tp, pp, zero)
            in_new_process(prepare, "gpt", 2, **settings)
            in_new_process(run, trial := trial_for("gpt", **settings))
            peaks.append(record(trial, "perf.json")["peak_memory_mb"])
        shapes = json.loads((trial.inputs.artifacts / "program.json").read_text())["trainable"]
        weights = sum(map(math.prod, shapes.values()))
        # Four bytes each for the weight, its gradient and two moments.
        predicted = weights * [16, 8 + 8 / dp, 4 + 12 / dp, 16 / dp][zero] / (tp * pp) / 2**20
        added.append(peaks[1] - peaks[0])
        print(
            f"DP{dp} TP{tp} PP{pp} ZeRO-{zero}: peak {peaks[1]:5.0f} MB, of which {weights:,} weights add "
            f"{added[-1]:5.0f} MB, {added[-1] / added[0]:4.0%} of one process's; predicted {predicted:5.0f} MB"
        )


def compression() -> None:
    """The demo's model on two replicas."""
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.jobs.convert import convert
    from ortsweep.jobs.export import export
    from ortsweep.sweep.trial import Trial

    demo = yaml.safe_load(Path(__file__).parents[1].joinpath("config/config.yaml").read_text())
    base = {key: demo[key] for key in ("model", "data", "global_batch_size", "num_updates", "optimizer", "lr_params")}
    for method in (None, "bfloat16", "powersgd"):
        sharding = {"enable_gradient_compression": True, "compression_method": method} if method else {}
        trial = Trial.from_config(base | {"training_optimizer_name": "Lamb"} | layout(2, **sharding))
        for stage in () if method else (convert, export, build_artifacts):
            stage(trial)
        run(trial)
        accuracy, performance = record(trial, "evaluation.json")["accuracy"], record(trial, "perf.json")
        print(
            f"{method or 'exact':9} accuracy {accuracy:.3f}  {performance['bytes_sent'] / 1e6:6.1f} MB sent  "
            f"{performance['samples_per_second']:.0f} samples/s"
        )


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, compression)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        for name in arguments.parts:
            parts[name]()


if __name__ == "__main__":
    main()
