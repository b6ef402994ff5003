"""The contrastive loss of a large batch, and the held-out ranking where texts repeat."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ortsweep.objectives import objective_named
from ortsweep.objectives.retrieval import retrieve


@pytest.mark.parametrize("at_once", [1 << 20, 30])
def test_blocks_of_scores_and_fillers_change_nothing(monkeypatch, at_once):
    monkeypatch.setattr("ortsweep.objectives.contrastive.SCORES_AT_ONCE", at_once)
    groups = torch.randn(7, 3, 4, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)
    is_text = torch.ones(7, 3, dtype=torch.bool)
    is_text[::2, 2] = False
    documents = torch.cat([groups[:, 1], groups[1::2, 2]])
    expected = functional.cross_entropy(3 * torch.cosine_similarity(groups[:, :1], documents, 2), torch.arange(7))
    objective = objective_named("contrastive", given_args={"scale": 3}, given_together=3)
    loss = objective.of_all(groups.flatten(0, 1), {"is_text": is_text.flatten()}) / 21
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, groups), torch.autograd.grad(expected, groups))


@pytest.mark.parametrize("at_once", [1 << 20, 50])
def test_a_repeated_document_is_one_rival_and_another_match_is_none(monkeypatch, at_once):
    monkeypatch.setattr("ortsweep.objectives.retrieval.SCORES_AT_ONCE", at_once)
    random = np.random.default_rng(0)
    of_text, texts, is_text = random.standard_normal((20, 5)), random.integers(20, size=(30, 3)), np.ones((30, 3), bool)
    is_text[::3, 2] = False
    losses, ranks = retrieve(of_text[texts.ravel()].astype(np.float32), texts, is_text, 4.0)

    unit = of_text / np.linalg.norm(of_text, axis=1, keepdims=True)
    for (anchor, positive, _), loss, rank in zip(texts, losses, ranks, strict=True):
        rivals = set(texts[:, 1:][is_text[:, 1:]]) - set(texts[texts[:, 0] == anchor, 1]) - {anchor}
        scores = 4 * unit[[positive, *rivals]] @ unit[anchor]
        assert (loss, rank) == (pytest.approx(np.log(np.exp(scores).sum()) - scores[0], 1e-5), sum(scores >= scores[0]))


def test_a_model_that_gives_all_texts_one_vector_finds_nothing():
    _, ranks = retrieve(np.eye(3, dtype=np.float32)[[0] * 8], np.arange(8).reshape(4, 2), np.ones((4, 2), bool), 20.0)
    assert ranks.tolist() == [4] * 4
