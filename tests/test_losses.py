import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import T3, blobs, mlp, train
from torch.nn import functional as F

import labelnoise_toolkit as lt

CORRECTIONS = [lt.ForwardCorrection, lt.ImportanceReweight, lt.TRevision]


def batch(rows=12):
    rng = np.random.default_rng(0)
    logits, target = 2 * rng.normal(size=(rows, 3)), rng.integers(3, size=rows)
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return torch.tensor(logits, requires_grad=True), torch.tensor(target), probs, probs[range(rows), target]


def test_forward_matches_its_formula():
    logits, target, probs, _ = batch()
    expected = -np.log((probs @ T3.numpy())[range(12), target])
    np.testing.assert_allclose(lt.ForwardCorrection(T3, reduction="none")(logits, target).detach(), expected, 1e-12)
    assert torch.autograd.gradcheck(lambda z: lt.ForwardCorrection(T3)(z, target), logits)


@pytest.mark.parametrize("kind", [lt.ImportanceReweight, lt.TRevision])
def test_reweighting_matches_its_formula_and_detaches_the_weight(kind):
    logits, target, probs, own = batch()
    weight = own / (probs @ T3.numpy())[range(12), target]
    losses = kind(T3, reduction="none")(logits, target)
    losses.sum().backward()
    np.testing.assert_allclose(losses.detach(), -weight * np.log(own), 1e-12)
    np.testing.assert_allclose(logits.grad, weight[:, None] * (probs - np.eye(3)[target]), 1e-10)


def test_robust_losses_match_their_formulas():
    logits, target, probs, own = batch()
    reverse = -(probs * np.where(np.eye(3)[target] == 1, 0, -4)).sum(1)
    cases = [
        (lt.GCE(0.7), (1 - own**0.7) / 0.7),
        (lt.SCE(0.1, 2.0), -0.1 * np.log(own) + 2 * reverse),
        (lt.Bootstrap(0.8), -0.8 * np.log(own) - 0.2 * np.log(probs.max(1))),
        (lt.Bootstrap(0.9, hard=False), -0.9 * np.log(own) - 0.1 * (probs * np.log(probs)).sum(1)),
    ]
    for criterion, expected in cases:
        assert criterion(logits, target).item() == pytest.approx(expected.mean(), rel=1e-12)


def test_elr_matches_its_formula_over_two_visits():
    logits, target, probs, own = batch()
    criterion = lt.ELR(12)
    for weight in (0.3, 0.51):
        expected = -np.log(own) + 3 * np.log(1 - weight * (probs**2).sum(1))
        assert criterion(logits, target, index=torch.arange(12)).item() == pytest.approx(expected.mean(), rel=1e-6)


@pytest.mark.parametrize("kind", CORRECTIONS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_identity_is_cross_entropy_with_unlabelled_rows(kind, reduction):
    logits, target, *_ = batch()
    target[3] = -100
    expected = F.cross_entropy(logits, target, reduction=reduction)
    torch.testing.assert_close(kind(np.eye(3), reduction=reduction)(logits, target), expected, rtol=1e-12, atol=0)


@given(st.sampled_from(CORRECTIONS), st.integers(0, 999), st.sampled_from([1, 1e4, 1e30]))
def test_zeros_in_t_and_huge_logits_stay_finite(kind, seed, scale):
    rng = np.random.default_rng(seed)
    matrix = rng.random((4, 4)) * (rng.random((4, 4)) < 0.4) + np.eye(4)[rng.integers(4, size=4)]
    logits = torch.tensor(scale * rng.normal(size=(8, 4)), dtype=torch.float32, requires_grad=True)
    loss = kind(matrix / matrix.sum(1, keepdims=True))(logits, torch.arange(8) % 4)
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


@given(st.integers(0, 999))
def test_revision_is_valid_and_ignores_batch_order(seed):
    rng = torch.Generator().manual_seed(seed)
    first, second = lt.TRevision(T3), lt.TRevision(T3)
    for _ in range(3):
        logits = torch.randn(1100, 3, generator=rng, dtype=torch.float64).round()  # with ties
        target, order = (logits + torch.randn(1100, 3, generator=rng)).argmax(1), torch.randperm(1100, generator=rng)
        assert first(logits, target).item() == pytest.approx(second(logits[order], target[order]).item(), rel=1e-12)
    assert first.slack.abs().sum() > 0 and first.transition.min() >= 0
    torch.testing.assert_close(first.transition.sum(1), torch.ones(3, dtype=torch.float64))


@pytest.mark.parametrize("start", [np.eye(3), lt.uniform_matrix(3, 0.1), lt.uniform_matrix(3, 0.6), T3.flip(0, 1)])
def test_revision_mends_a_wrong_matrix(start):
    x, true = blobs(6000)
    criterion = lt.TRevision(start)
    train(mlp(), criterion, x, lt.ClassDependentNoiser(T3, 0).corrupt(true), 400, batch=128)
    assert lt.transition_error(criterion.transition, T3) < lt.transition_error(start, T3) / 3


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (T3.T, r"\.T"),
        (T3 * np.nan, "finite"),
        (T3[:2], "square"),
        (100 * T3, "sums to 100"),
        ([[1.5, -0.5], [0, 1]], "negative"),
    ],
)
def test_bad_matrices_are_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        lt.ForwardCorrection(matrix)


def test_a_matrix_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="4 columns, but T has 3"):
        lt.TRevision(T3)(torch.zeros(2, 4), torch.tensor([0, 1]))
