"""Small modules that a plain trace gets wrong, or cannot hold at all. Each takes 8 features, and has 3 classes."""

import copy
import math
import random
import types
from collections import namedtuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support.project import write_shards


def write_data(ignoring=slice(0), shift=0):
    generator = np.random.default_rng(0)
    mixing, parts = generator.normal(size=(8, 3)), []
    for folder, count in (("train", 64), ("test", 37)):
        x = generator.normal(size=(count, 8)).astype(np.float32)
        labels = (x @ mixing).argmax(1)
        labels[ignoring] = -100
        parts.append(write_shards(folder, x=x + shift, labels=labels))
    return parts


def config(name, **arguments):
    model = {"factory": f"support.modules:{name}", "args": arguments}
    data = {"train_data_dir": "train", "test_data_dir": "test", "shuffle_data": False}
    return {"model": model, "batch_size": 16, "num_updates": 40, "lr_params": {"initial_lr": 0.1}} | data


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 3)

    def middle(self, h):
        return h.relu()

    def forward(self, x):
        return self.b(self.middle(self.a(x)))


def with_middle(function):
    """A module that has this function between its two layers."""
    return type(function.__name__, (Plain,), {"middle": function})


@with_middle
def StraightThrough(self, h):
    return h + (h.round() - h).detach()


@with_middle
def ThroughData(self, h):
    return h * h.data.sigmoid()


class NoGrad(Plain):
    def forward(self, x):
        with torch.no_grad():
            h = self.a(x).relu()
        return self.b(h)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.1 * gradient


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x, limit):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > ctx.limit] = 0
        return gradient, None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Clip(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-5, 5)


sign = Sign.apply


@with_middle
def Reversal(self, h):
    return Reverse.apply(h.tanh())


@with_middle
def Binarized(self, h):
    return sign(h, 1.0)


@with_middle
def OwnProduct(self, h):
    return Product.apply(Product.apply(h, self.b.weight.T).tanh(), self.b.weight)


@with_middle
def ClippedBackward(self, h):
    return Clip.apply(h)


@with_middle
def Checkpointed(self, h):
    return checkpoint(torch.tanh, checkpoint(torch.sin, h, use_reentrant=True), use_reentrant=False)


@with_middle
def Hooked(self, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: -gradient)
    return h.relu()


@with_middle
def ScaledInTraining(self, h):
    return h.relu() * (2 if self.training else 1)


@with_middle
def DropPath(self, h):
    return h.relu() * (torch.rand(h.shape[0], 1) < 0.7).float() / 0.7 if self.training else h.relu()


@with_middle
def Noisy(self, h):
    if self.training:
        h = h * torch.empty_like(h).bernoulli_(0.5) + torch.randn_like(h) + torch.empty_like(h).uniform_(-1, 2)
    return h


@with_middle
def ChannelDropout(self, h):
    return functional.dropout2d(h.view(-1, 4, 2, 2), 0.25, self.training).flatten(1)


@with_middle
def AlwaysDropping(self, h):
    return functional.dropout(h, 0.5)


@with_middle
def CeilPooled(self, h):
    image = h.view(-1, 1, 4, 4)
    plain = functional.avg_pool2d(image[..., 1:, 1:], 2, ceil_mode=True)
    padded = functional.avg_pool2d(image, 3, 2, padding=1, ceil_mode=True)
    return torch.cat([plain.flatten(1), padded.flatten(1), h[:, :3]], 1)


@with_middle
def LayerDrop(self, h):
    return h if self.training and torch.rand([]) < 0.01 else h.tanh()


@with_middle
def PythonChance(self, h):
    return h if random.random() < 0.5 else h.tanh()


@with_middle
def Branching(self, h):
    return h.tanh() if h[0, 0] > 0 else h.relu()


@with_middle
def ClampingItsWeight(self, h):
    self.b.weight.data.clamp_(-0.01, 0.01)
    return h


@with_middle
def Eigenvalues(self, h):
    return h + torch.linalg.eigvalsh(h.view(-1, 4, 4)).repeat(1, 4)


@with_middle
def ClampingLater(self, h):
    with torch.no_grad():
        self.b.weight.clamp_(min=-1)
    return h


@with_middle
def WrittenThroughData(self, h):
    h.data.clamp_(-0.5, 0.5)
    return h.sin()


@with_middle
def ClampedUnseen(self, h):
    with torch.no_grad():
        h[:, :2] = 1
        h.clamp_(-0.5, 0.5)
    return h.sin()


@with_middle
def SignedInPlace(self, h):
    h.data = h.data.sign()
    return h


@with_middle
def DetachedInPlace(self, h):
    return h * h.sigmoid().detach_()


class SafeRoot(torch.autograd.Function):
    """The derivative of its `forward` is not a number at zero."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum(1, keepdim=True).sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * functional.normalize(ctx.saved_tensors[0])


@with_middle
def RootOfZero(self, h):
    return h + SafeRoot.apply(0 * h)


class Saturating(Product):
    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T * (x.abs() < 5), x.T @ gradient


@with_middle
def SaturatedBackward(self, h):
    return h + Saturating.apply(h, self.b.weight.T).sum()


@with_middle
def Mixup(self, h):
    share = torch.distributions.Beta(0.4, 0.4).sample().item() if self.training else 1
    return share * h + (1 - share) * h.flip(0)


@with_middle
def Sampling(self, h):
    return torch.distributions.Normal(h, h.sigmoid()).rsample() if self.training else h


@with_middle
def ScaledByItem(self, h):
    return h / self.a.weight.abs().max().item()


@with_middle
def Averaging(self, h):
    self.mean = 0.9 * getattr(self, "mean", 0) + 0.1 * h.detach().mean(0)
    return h - self.mean


@with_middle
def Autocasting(self, h):
    with torch.autocast("cpu", torch.bfloat16):
        return (h @ torch.eye(16)).float()


@with_middle
def BySize(self, h):
    return h - h.mean(0) if self.training and h.size(0) > 8 else h


@with_middle
def GhostBatches(self, h):
    return torch.cat([part - part.mean(0) for part in h.chunk(math.ceil(int(h.size(0)) / 8))])


class HookedAtTheRoot(Plain):
    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(lambda _, arguments: arguments[0] * 2)

    def forward(self, x, /):
        return super().forward(x)


class Structured(Plain):
    """Keeps what it has seen, which changes no result."""

    def middle(self, h):
        self.seen = {"size": h.shape[0], "mean": h.detach().mean(), "all": h.detach()}
        return h.relu()


class Renormalizing(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 16, max_norm=20)

    def middle(self, h):
        return h + self.table((h[:, 0] > 0).long())


class Teacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.a).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.data.lerp_(self.a.weight.data, 0.01)
        return self.b(self.a(x) + self.teacher(x))


class Scheduled(Plain):
    """Its counter changes only the gradient."""

    def __init__(self, keeper):
        super().__init__()
        self.clock = types.SimpleNamespace(step=0) if keeper == "helper" else None
        if keeper == "buffer":
            self.register_buffer("step", torch.tensor(0))
        else:
            self.step = np.int64(0) if keeper == "numpy" else torch.zeros(1)

    def middle(self, h):
        clock = self.clock or self
        clock.step += 1
        return h.detach() if clock.step < 100 else h


def data_parallel():
    return nn.DataParallel(Plain())


def compiled():
    return torch.compile(Plain())


def scripted():
    return nn.Sequential(torch.jit.script(nn.Linear(8, 3)))


def all_scripted(kind):
    return torch.jit.script(globals()[kind]())


def Dropping():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 3))


class Rounding(Plain):
    def middle(self, h):
        return h + (h.round() - h).detach()


class Drifting(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(16))

    def middle(self, h):
        self.shift.add_(0.1)
        return h + self.shift


class Recurrent(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.a, self.b = nn.LSTM(2, 8, num_layers=2, dropout=dropout, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.b(self.a(x.view(-1, 4, 2))[0][:, -1])


class Packed(Recurrent):
    def __init__(self, unpacks):
        super().__init__(dropout=0)
        self.a, self.unpacks = nn.LSTM(2, 8, batch_first=True), unpacks

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(-1, 4, 2), 2 + (x[:, :2] > 0).sum(1), True, False)
        steps, (last, _) = self.a(packed)
        return self.b(nn.utils.rnn.pad_packed_sequence(steps, True)[0].sum(1) if self.unpacks else last[0])


class FrozenRecurrent(Recurrent):
    def __init__(self):
        super().__init__(dropout=0)
        self.a.requires_grad_(False)


class Normalized(Plain):
    def __init__(self, **options):
        super().__init__()
        self.norm = nn.BatchNorm1d(16, **options)
        self.a.bias.requires_grad_(False)  # its gradient would be all rounding

    def middle(self, h):
        return self.norm(h).relu()


class FrozenNorm(Normalized):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class SharedNorm(Normalized):
    def middle(self, h):
        return self.norm(self.norm(h).tanh() * 2)


class InstanceNormalized(Normalized):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)

    def middle(self, h):
        return self.norm(h.view(-1, 4, 4)).flatten(1)


class Centred(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("peak", torch.ones(()), persistent=False)

    def middle(self, h):
        centred = (h - self.centre.clone()) / self.peak
        if self.training:
            self.centre.mul_(0.9).add_(0.1 * h.detach().mean(0))
            self.peak = torch.maximum(self.peak, h.detach().abs().max())
        return centred.relu()


class Counting(Plain):
    def __init__(self, warm_up):
        super().__init__()
        self.calls, self.warm_up = 0, warm_up

    def middle(self, h):
        self.calls += 1
        return h.tanh() if self.warm_up and self.calls > self.warm_up else h


class Gated(Counting):
    def __init__(self):
        super().__init__(warm_up=500)
        self.gate = nn.Parameter(torch.zeros(()))

    def middle(self, h):
        return h + self.gate * super().middle(h)


class Outputs(Plain):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        h = self.a(x).relu()
        if self.kind == "named tuple":
            return namedtuple("Result", "embedding logits")(h, self.b(h))
        return (h, None, self.b(h)) if self.kind == "tuple" else {"embedding": h, self.kind: self.b(h)}


class Attending(nn.Module):
    """The first two of four positions are padding wherever the first feature is positive."""

    def __init__(self, mask):
        super().__init__()
        self.a, self.b, self.mask = nn.Linear(2, 24, bias=False), nn.Linear(32, 3), mask
        self.bias = nn.Parameter(torch.zeros(4, 4), requires_grad=mask == "trained")

    def forward(self, x):
        q, k, v = self.a(x.view(-1, 1, 4, 2)).chunk(3, -1)
        window = torch.ones(4, 4, dtype=torch.bool).tril().triu(-1)
        mask = window & ((x[:, 0] < 0).view(-1, 1, 1, 1) | (torch.arange(4) > 1))
        if self.mask != "boolean":
            mask = self.bias + torch.zeros_like(mask, dtype=x.dtype).masked_fill(~mask, -torch.inf)
        return self.b(functional.scaled_dot_product_attention(q, k, v, mask).flatten(1))


class Blinded(Attending):
    """Some queries see no key, and the loss counts them all the same."""

    def forward(self, x):
        q, k, v = self.a(x.view(-1, 1, 4, 2)).chunk(3, -1)
        scores, kept = q @ k.transpose(2, 3) / 8**0.5, (x[:, :4] > -0.3).view(-1, 1, 1, 4)
        seen, future = kept & kept.transpose(2, 3), torch.ones(4, 4, dtype=torch.bool).triu(1)
        scores = {
            "product": lambda: scores + (1 - seen.float()) * -1e9,
            "keys": lambda: scores + (1 - (kept & kept[..., :1]).float()) * -1e9,
            "choice": lambda: scores + torch.where(seen, 0.0, torch.finfo(torch.float32).min),
            "two sums": lambda: scores + future.float() * -1e9 + (1 - kept.float()) * -1e9,
            "filled": lambda: scores.masked_fill(~seen, -1e9),
            "filled and added": lambda: scores.masked_fill(future, -1e9) + (1 - kept.float()) * -1e9,
        }[self.mask]()
        return self.b((scores.softmax(-1) @ v).flatten(1))


def segmenter(classes):
    return nn.Sequential(nn.Conv2d(classes, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, classes, 1))


def fine_tuned_llama():
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
