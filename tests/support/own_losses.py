"""Losses as people write them, and some that break the contract."""

import torch
from torch.nn import functional as fn


def huber(outputs, labels, delta=1.0):
    return fn.huber_loss(outputs, labels, reduction="none", delta=delta)


def smooth_l1(outputs, labels):
    return fn.smooth_l1_loss(outputs.squeeze(), labels, reduction="none")


def quantiles(outputs, labels, shares):
    errors, shares = labels - outputs, torch.tensor(shares)
    return torch.maximum(shares * errors, (shares - 1) * errors).mean(1)


def gaussian(outputs, labels):
    mean, spread = outputs.unbind(-1)
    return fn.gaussian_nll_loss(mean, labels, fn.softplus(spread), reduction="none", eps=0.6)


def poisson(outputs, labels):
    return fn.poisson_nll_loss(outputs[:, 0], labels, reduction="none", full=True)


def piecewise(outputs, labels):
    losses = fn.l1_loss(outputs, labels, reduction="none")
    far = losses > 0.5
    losses[far] = 2 * losses[far] ** 2
    return losses.view(len(losses), -1).sum(1)


def weighted_bce(logits, labels, weight=3.0):
    return fn.binary_cross_entropy_with_logits(logits, labels, pos_weight=torch.tensor(weight), reduction="none")


def binary_focal(logits, labels):
    probabilities = logits.sigmoid()
    of_labels = torch.where(labels == 1, probabilities, 1 - probabilities)
    return -((1 - of_labels) ** 2) * of_labels.log()


def of_the_first(logits, labels):
    """It also runs on two outputs, and would train the score of class 0 to stand for class 1."""
    return binary_focal(logits[:, 0], labels)


def insensitive(outputs, labels):
    return fn.relu((outputs - labels).abs() - 1)


def focal(logits, labels, gamma=2.0):
    losses = fn.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-losses)) ** gamma * losses


def of_probabilities(probabilities, labels):
    return (probabilities - fn.one_hot(labels, probabilities.shape[1])).square().sum(1)


def transposed(logits, labels):
    return focal(logits.transpose(1, 2), labels)


def masked(logits, labels):
    losses = fn.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), reduction="none", ignore_index=-100)
    return ((1 - torch.exp(-losses.detach())) * losses)[labels.view(-1) != -100]


def selected(logits, labels):
    counts = labels != -100
    return focal(logits[counts], labels[counts])


def gathered(logits, labels):
    """It knows nothing of ignored labels."""
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1) + 0.1 * logits.logsumexp(-1) ** 2


def of_each_text(logits, labels):
    return fn.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1) / (labels != -100).sum(1)


def with_padding(logits, labels):
    return fn.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean(1)


def shifting(logits, labels):
    return fn.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
