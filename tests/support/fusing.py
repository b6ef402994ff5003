"""Has trials on a CPU run as they do on a GPU: in fused regions, and as replayed graphs of rounded sizes."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from ortsweep.runtime.torch import cuda_graphs
from ortsweep.runtime.torch.regions import inductor, region
from ortsweep.training import shaping, stage_runner

FUSED = {"torch_compile": True}


@contextlib.contextmanager
def watching_regions(with_inductor):
    """Yields the regions that are made meanwhile. Without Inductor, each runs as the graph that it would be given."""
    lowered = inductor.lowered if with_inductor else lambda graph, *_: graph
    with (
        mock.patch.object(region, "REGIONS", {}),
        mock.patch.object(inductor, "lowered", lowered),
    ):
        yield region.REGIONS.values()


def ran_fused(regions):
    return bool(regions) and not any(each.unfused_runs for each in regions)


class Replays:
    """Stands in for CUDA graphs. A replay sees only the tensors that its recording saw, and fills the same results."""

    def __init__(self):
        self.recorded = self.replayed = 0

    def _capture(self, work, *_):
        made, first = work(), [True]  # which has done the work of the first replay
        self.recorded += 1

        def replay():
            self.replayed += 1
            if not (first and first.pop()):
                for name, tensor in work().items():
                    made[name].data = tensor

        return SimpleNamespace(replay=replay, pool=lambda: None), made

    @contextlib.contextmanager
    def in_use(self):
        with (
            mock.patch.object(cuda_graphs, "capture", self._capture),
            mock.patch.object(stage_runner, "_has_cuda_graphs", lambda machine: machine.executor == "torch"),
            mock.patch.multiple(shaping, _TOKENS=(2, 16)),  # for texts of a few tokens
        ):
            yield self
