"""Each function that is replaced for the export gives PyTorch's values and gradients, at another batch size too."""

import pytest
import torch
from torch import nn
from torch.nn import functional as fn

from ortsweep.errors import UserError
from ortsweep.jobs.guard import guard
from support import project

LABELS = torch.tensor([[0, 2, -100], [1, 1, 3], [3, 0, 2], [2, -100, 0], [1, 3, 3]])
TOKENS = torch.tensor([[1, 2, 0], [0, 0, 0], [4, 4, 3]])
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 1.5])


def labels(x):
    return LABELS.expand(x.shape[0], -1, -1)


def sampled(**options):
    return lambda x: fn.grid_sample(x, 3 * x[:, :2].permute(0, 2, 3, 1), **options)


# Each takes [batch, 4, 5, 3].
CASES = {
    "adaptive 1d": lambda x: fn.adaptive_avg_pool1d(x.flatten(2), 4),
    "adaptive 3d": lambda x: fn.adaptive_avg_pool3d(x.unsqueeze(1), (3, None, 2)),
    "reflection": sampled(padding_mode="reflection", align_corners=False),
    "aligned reflection": sampled(padding_mode="reflection", align_corners=True),
    "nearest": sampled(mode="nearest", align_corners=False),
    "volumes": lambda x: fn.grid_sample(x.unsqueeze(1), x.unsqueeze(1), align_corners=False),
    "aligned grid": lambda x: fn.affine_grid(x[:, 0, :2], [x.shape[0], 1, 3, 4], align_corners=True),
    "fold": lambda x: fn.fold(x[:, :, :4].flatten(2), (6, 5), 2, dilation=(1, 2), padding=1, stride=(2, 2)),
    "diff": lambda x: x.diff(n=2, dim=2, prepend=x[:, :, :1]),
    "repeat": lambda x: x.repeat_interleave(2, -2),
    "split": lambda x: torch.cat(x.tensor_split(2, 2)[::-1], 2),
    "axes": lambda x: x.movedim(1, -1).permute(0, -1, 1, 2).cumsum(1) * (x > 0).cumsum(1),
    "index_add_": lambda x: x.clone().index_add_(1, torch.tensor([0, 0, 3, 1]), x.sin(), alpha=2),
    "triangle": lambda x: x[:, :, *torch.tril_indices(5, 3, -1)],
    "expm1": lambda x: (1e-4 * x).expm1() * 1e4,
    "rms_norm": lambda x: fn.rms_norm(x, [5, 3], x.mean((0, 1))),
    "bag max": lambda x: x.mean() + fn.embedding_bag(TOKENS, x.mean((0, 1)), mode="max", padding_idx=0).sum() * x,
    "bag sum": lambda x: fn.embedding_bag(TOKENS, x.mean((0, 1)), mode="sum", per_sample_weights=x[0, 0, :3]).sum() * x,
    "smoothing": lambda x: fn.cross_entropy(x, labels(x), WEIGHTS, label_smoothing=0.2) * x,
    "ignored size": lambda x: fn.cross_entropy(x, labels(x).abs().clamp(0, x.size(1)), ignore_index=x.size(1)) * x,
    "size in nll": lambda x: fn.nll_loss(x, labels(x).abs().clamp(0, x.size(1)), ignore_index=x.size(1)) * x,
    "sizes in pools": lambda x: fn.avg_pool2d(x, x.shape[2:]) * fn.max_pool2d(x, (x.size(2), 1)),
    "sizes in norms": lambda x: fn.layer_norm(x, x.shape[1:]) * fn.group_norm(x, x.size(1) // 2),
    "sizes in windows": lambda x: fn.unfold(fn.pixel_shuffle(x, x.size(1) // 2), x.size(3)),
    "size in a slope": lambda x: fn.interpolate(fn.leaky_relu(x, 1 / x.size(2)), scale_factor=x.size(1) // 2),
    "soft labels": lambda x: fn.cross_entropy(x, (2 * x).softmax(1), WEIGHTS, reduction="none"),
    "bce": lambda x: fn.binary_cross_entropy(x.sigmoid(), (x > 0.3).float(), reduction="none"),
    "huber": lambda x: fn.huber_loss(x, x.detach().sin() + 0.5, delta=0.5) * fn.smooth_l1_loss(x, -x, reduction="none"),
    "bce of logits": lambda x: (
        fn.binary_cross_entropy_with_logits(99 * x, x.sin(), x.detach(), pos_weight=WEIGHTS[:3]) * x
    ),
    "powers": lambda x: x.relu() ** 0 * x.cosh(),
    "channel dropout": lambda x: fn.dropout1d(x.flatten(2), 0.3) + fn.dropout3d(x, 0.6).flatten(2),
    "alpha dropout": lambda x: fn.feature_alpha_dropout(x, 0.3, training=True),
    "draws": lambda x: torch.normal(x, 2.0) * x + x.clone().normal_(1, 3) + torch.bernoulli(x.sigmoid()),
    "gumbel": lambda x: fn.gumbel_softmax(x, 0.5, hard=True, dim=1) + fn.gumbel_softmax(x) + x.clone().exponential_(2),
    "rrelu": lambda x: fn.rrelu(x, 0.1, 0.5, training=True) + fn.rrelu(x.sin()),
    "logsigmoid": lambda x: fn.logsigmoid(200 * x) / 200,
    "median": lambda x: x.median(1, keepdim=True).values + torch.median(x, -1)[0].unsqueeze(-1),
    "adaptive maximum": lambda x: fn.adaptive_max_pool2d(x, (3, 2)) + fn.adaptive_max_pool1d(x[:, :, 0], 1)[..., None],
    "divisor": lambda x: fn.avg_pool2d(x, (3, 2), 1, 1, divisor_override=4),
    "area": lambda x: fn.interpolate(x, (3, 2), mode="area"),
    "nearest-exact": lambda x: fn.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
    "antialias": lambda x: fn.interpolate(x, (3, 2), mode="bicubic", antialias=True),
    "length": lambda x: x.view(len(x), 3, -1).softmax(-1),
    "choice": lambda x: x[:, 0, 0] * torch.multinomial(x[:, 1].flatten(1).softmax(1), 1),
    "unpool": lambda x: fn.max_unpool2d(*fn.max_pool2d(x, 2, 1, return_indices=True), 2, 1),
    "distances": lambda x: torch.cdist(y := x.flatten(2), y) + torch.cdist(y, y + 1, p=1),
    "many distances": lambda x: torch.cdist(x.view(-1, 30, 2), x[:, 0, :, :2] + 3),
    "one constant twice": lambda x: torch.cat([x, ones := torch.ones_like(x)], 1) * torch.cat([ones, x.sin()], 1),
    "grouped attention": lambda x: fn.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x @ x.mT, enable_gqa=True),
}


class Around(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.first, self.case, self.last = nn.Linear(5, 60), CASES[case], nn.LazyLinear(3)

    def forward(self, x):
        return self.last(self.case(self.first(x).view(-1, 4, 5, 3)).flatten(1))


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_pytorch(workdir, case):
    project.write_data()
    trial = project.prepare({"model": {}, "model.factory": f"{__file__}:Around", "model.args.case": case})
    assert guard(trial).largest_error < 1e-4


def test_any_other_size_where_onnx_takes_a_constant_is_named(workdir, monkeypatch):
    monkeypatch.setattr("ortsweep.capture.tracing.with_sizes_as_constants", lambda _, *arguments: arguments)
    project.write_data()
    for case, operator in {"ignored size": "cross_entropy_loss", "sizes in pools": "avg_pool2d"}.items():
        with pytest.raises(UserError, match=f"`aten::{operator}` is given a tensor or a tensor's size"):
            project.prepare({"model": {}, "model.factory": f"{__file__}:Around", "model.args.case": case})
