"""A user's program, which gives every public name all its released arguments. It writes what it got to a JSON file."""

import collections
import json
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import ortsweep
from ortsweep import parallel
from ortsweep.models.cnn import cnn
from ortsweep.models.gpt import gpt
from ortsweep.models.mlp import mlp
from ortsweep.models.vit import vit
from ortsweep.optim import Lamb
from ortsweep.parallel import Backend, RankError, Seat, join, launch, stop_requests, synchronize_gradients


def wave(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).sin().view(shape)


def described(model, inputs):
    """Configs name the weights, and stored checkpoints have their shapes."""
    model.double().eval()
    for weight in model.parameters():
        weight.data = wave(*weight.shape) / 4
    return {
        "weights": " ".join(f"{name}:{'x'.join(map(str, each.shape))}" for name, each in model.named_parameters()),
        "dropout": max(each.p for each in model.modules() if isinstance(each, torch.nn.Dropout)),
        "outputs": model(inputs).flatten()[-3:].tolist(),
    }


def factories():
    images, tokens = wave(1, 1, 8, 8), torch.tensor([[2, 0, 1, 1]])
    of_images = {"input_shape": [1, 8, 8], "num_outputs": 3, "dropout": 0.25}
    of_blocks = {"width": 8, "layers": 1, "heads": 2}
    return {
        "mlp": described(mlp(**of_images, hidden=[4, 5]), images),
        "cnn": described(cnn(**of_images, channels=[2]), images),
        "vit": described(vit(**of_images, **of_blocks, patch=2), images),
        "gpt": described(gpt(input_shape=[4], num_outputs=3, **of_blocks, dropout=0.25, bias=True), tokens),
        **{f"default {each.__name__}": described(each([1, 8, 8], 3), images) for each in (mlp, cnn, vit)},
        "default gpt": described(gpt([4], 3), tokens),
    }


def stepped(make_optimizer):
    weight = torch.nn.Parameter(wave(2, 2))
    optimizer = make_optimizer([weight])

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 2).square().sum()).backward()
        return loss

    losses = [optimizer.step(closure=closure).item() for _ in range(3)]
    return {"losses": losses, "weight": weight.flatten().tolist(), "grad_norm": optimizer.grad_norm.item()}


def restored(params):
    """From a state_dict as the release saved it."""
    group = {"lr": 0.1, "weight_decay": 0.0, "betas": (0.8, 0.9), "eps": 1e-6, "bias_correction": True}
    group |= {"max_norm": 1.0, "ratio_min": None, "ratio_max": None, "params": [0], "step": torch.tensor([5])}
    optimizer = Lamb(params)
    state = {0: {"exp_avg": wave(2, 2), "exp_avg_sq": wave(2, 2).square()}}
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    return optimizer


def optimizers():
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1, "bias_correction": False}
    return {
        "defaults": stepped(Lamb),
        "by name": stepped(lambda params: Lamb(params=params, **options, max_norm=2.0, ratio_max=0.5)),
        "by position": stepped(lambda params: Lamb(params, 0.1, (0.8, 0.9), 0.01, 0.1, max_norm=None, ratio_min=2.0)),
        "groups": stepped(lambda params: Lamb([{"params": params, **options}])),
        "restored": stepped(restored),
    }


def talk(backend, factor):
    summed, scattered, gathered, spread, gradient = (torch.arange(3.0) + factor * backend.rank for _ in range(5))
    backend.all_reduce(tensor=summed)
    part = backend.reduce_scatter(tensor=scattered, sizes=[1, 2])
    backend.all_gather(tensor=gathered, sizes=[1, 2])
    backend.broadcast(tensor=spread, source=1)
    synchronize_gradients(tensors=[gradient], backend=backend, minimum_parameter_group_size=2)
    backend.send(tensor=part[:1], destination=1 - backend.rank)
    backend.receive(tensor=(received := torch.zeros(1)), source=1 - backend.rank)
    group = backend.subgroup(ranks=[1, 0])
    backend.flush()
    backend.barrier()
    traffic = backend.traffic
    return {
        "values": torch.cat([summed, part, gathered, spread, gradient, received]).tolist(),
        "ranks": [backend.rank, backend.size, group.rank],
        "counted": [traffic.bytes_sent > 0, traffic.messages > 0, traffic.seconds_waiting > 0],
    }


class Delivered:
    def is_completed(self):
        return True

    def wait(self):
        pass


MAIL = collections.defaultdict(collections.deque)


class Mailboxes(Backend):
    def __init__(self, name, rank, size):
        super().__init__(rank, size)
        self.name = name

    def _start_send(self, tensor, destination, tag):
        MAIL[self.name, self.rank, destination, tag].append(tensor.clone())
        return Delivered()

    def _receive(self, tensor, source, tag):
        deadline, box = time.monotonic() + 60, MAIL[self.name, source, self.rank, tag]
        while not box and time.monotonic() < deadline:
            time.sleep(0.001)
        tensor.copy_(box.popleft())

    def _subgroup(self, ranks, name):
        return Mailboxes(f"{self.name}/{name}", ranks.index(self.rank), len(ranks))


def mailboxes(seat):
    return Mailboxes(seat.folder, seat.rank, seat.size)


def joined(folder, rank):
    seat = Seat(rank=rank, size=2, folder=Path(folder), local_rank=rank, one_machine=True, timeout=60)
    assert seat == Seat(rank, 2, Path(folder), rank, True, 60)
    return talk(join(name="__main__:mailboxes", seat=seat), 10)


def fail(backend):
    raise ValueError("on purpose")


def ranks():
    found = {"gloo": launch(talk, 10, ranks=2, backend="gloo", timeout=120, preload=["json"])}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        found["own"] = list(pool.map(joined, [folder] * 2, range(2)))
    try:
        launch(fail, ranks=1, backend="in_memory")
    except RankError as error:
        found["failure"] = [isinstance(error, RuntimeError), "on purpose" in str(error)]
    with stop_requests() as requests:
        signal.raise_signal(signal.SIGUSR1)
        found["requests"] = list(requests)
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = {"Backend", "RankError", "Seat", "join", "launch", "stop_requests", "synchronize_gradients"}
    exported = {
        "snakefile": isinstance(ortsweep.SNAKEFILE, str) and Path(ortsweep.SNAKEFILE).is_file(),
        "parallel": sorted(names & set(parallel.__all__)),
    }
    results = {"names": exported, "factories": factories(), "optimizers": optimizers(), "ranks": ranks()}
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")
