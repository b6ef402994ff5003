"""The optimizers' formulas in float64, written out plainly. Shares no code with ortsweep, and needs only torch."""

import math

import torch

DEFAULTS = {
    "sgd": {"max_norm": None},
    "adam": {"epsilon": 1e-8, "max_norm": 1.0, "weight_decay_mode": 0},
    "lamb": {"epsilon": 1e-6, "max_norm": 1.0, "ratio_min": None, "ratio_max": None},
}
MOMENT_DEFAULTS = {"alpha": 0.9, "beta": 0.999, "do_bias_correction": True}


def as_float64(values):
    if isinstance(values, torch.Tensor):
        return values.detach().to("cpu", torch.float64, copy=True)
    return torch.tensor(values, dtype=torch.float64)


def norm(values):
    return math.sqrt((values * values).sum().item())


class ReferenceOptimizer:
    """`weights` are float64 numpy arrays if arrays were given, and float64 tensors if tensors were."""

    def __init__(self, name, weights, *, decays=None, **rule_fields):
        defaults = DEFAULTS[name] | ({} if name == "sgd" else MOMENT_DEFAULTS)
        if unknown := rule_fields.keys() - defaults.keys():
            raise TypeError(f"{name} has no {sorted(unknown)}")
        self.name = name
        self.rule = defaults | rule_fields
        self.decays = dict.fromkeys(weights, 0.0) | (decays or {})
        self.w = {key: as_float64(values) for key, values in weights.items()}
        self.m = {key: torch.zeros_like(w) for key, w in self.w.items()}
        self.v = {key: torch.zeros_like(w) for key, w in self.w.items()}
        self.t = 0
        self.directions, self.ratios = {}, {}
        self._given_tensors = all(isinstance(values, torch.Tensor) for values in weights.values())

    @property
    def weights(self):
        return {key: w if self._given_tensors else w.numpy() for key, w in self.w.items()}

    def step(self, gradients, learning_rate, loss_scale=1.0):
        """Returns the norm of the unscaled gradients, before clipping."""
        gradients = {key: as_float64(gradients[key]) for key in self.w}
        n = math.sqrt(sum((g * g).sum().item() for g in gradients.values()))
        if math.isfinite(n):
            c = self.rule["max_norm"]
            divisor = n / c if c is not None and n > loss_scale * c else loss_scale
            self.update({key: g / divisor for key, g in gradients.items()}, learning_rate)
        return n / loss_scale

    def update(self, gradients, learning_rate):
        """One update from float64 gradients that are already unscaled and clipped."""
        self.t += 1
        rule = {"sgd": self._sgd, "adam": self._adam, "lamb": self._lamb}[self.name]
        for key, g in gradients.items():
            rule(key, g, learning_rate)

    def _sgd(self, key, g, lr):
        self.w[key] = self.w[key] - lr * g

    def _moments(self, key, g):
        alpha, beta = self.rule["alpha"], self.rule["beta"]
        m = alpha * self.m[key] + (1 - alpha) * g
        v = beta * self.v[key] + (1 - beta) * g * g
        ca, cb = (1 - alpha**self.t, 1 - beta**self.t) if self.rule["do_bias_correction"] else (1.0, 1.0)
        return m, v, ca, cb

    def _adam(self, key, g, lr):
        w, decay, epsilon = self.w[key], self.decays[key], self.rule["epsilon"]
        m, v, ca, cb = self._moments(key, g)
        if self.rule["weight_decay_mode"] == 0:
            self.w[key] = w - lr * ((m / ca) / ((v / cb).sqrt() + epsilon) + decay * w)
        else:
            self.w[key] = (w - lr * (math.sqrt(cb) / ca) * m / (v.sqrt() + epsilon)) * (1 - lr * decay)
        self.m[key], self.v[key] = m, v

    def _lamb(self, key, g, lr):
        w = self.w[key]
        m, v, ca, cb = self._moments(key, g)
        d = self.decays[key] * w + (m / ca) / ((v / cb).sqrt() + self.rule["epsilon"])
        finite = d.isfinite()
        self.m[key] = torch.where(finite, m, self.m[key])
        self.v[key] = torch.where(finite, v, self.v[key])
        d = self.directions[key] = torch.where(finite, d, 0.0)
        r = self.ratios[key] = self._trust_ratio(norm(w), norm(d))
        moved = w - lr * r * d
        self.w[key] = torch.where(moved.isfinite(), moved, w)

    def _trust_ratio(self, weight_norm, direction_norm):
        if weight_norm == 0 or direction_norm == 0:
            return 1.0
        ratio, lowest, highest = weight_norm / direction_norm, self.rule["ratio_min"], self.rule["ratio_max"]
        if lowest is not None and ratio < lowest:
            return lowest
        if highest is not None and ratio > highest:
            return highest
        return ratio
