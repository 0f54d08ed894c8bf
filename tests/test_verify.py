"""Feeding reviewed rows back, and what a criterion reports of the noise."""

import numpy as np
import pytest
import scipy.stats
import torch
from scipy.special import logit
from support import DEFAULTS, META, T3, assert_same, blobs, build, mlp, setup, snapshot, train
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from labelnoise_toolkit._confidence import match_rate

ALL_ROWS = torch.arange(256)


def suspects(kind, criterion, x, y):
    return criterion.suspects() if "bank" in kind else criterion.suspects(TensorDataset(x, y), progress=False)


@pytest.mark.parametrize("kind", META)
def test_verified_rows_train_on_their_class_and_leave_the_list_even_after_reloading(kind):
    model, first, x, y = setup(kind)
    train(model, first, x, y, 10)
    first.verify([3, 255, 7], np.array([0, 0, 0]))
    first.verify(torch.tensor([255, 9]), [2, 1])
    criterion, rows, true = setup(kind, model)[1], [3, 7, 9, 255], torch.tensor([0, 0, 1, 2])
    criterion.load_state_dict(first.state_dict())
    targets = criterion.targets(model(x), y, inputs=x, index=ALL_ROWS)
    torch.testing.assert_close(targets.probs[rows], F.one_hot(true).float(), rtol=0, atol=1e-3)
    assert targets.weight[rows].tolist() == [1] * 4
    assert sorted(suspects(kind, criterion, x, y).index) == [row for row in range(256) if row not in rows]
    assert "net" in kind or torch.equal(criterion.soft_labels[rows], F.one_hot(true).float())


@pytest.mark.parametrize(
    ("index", "true", "cause"),
    [
        ([1, 2], [0], "one for each"),
        ([256], [0], "from 0 to 255"),
        ([1], [3], "out of range"),
        ([1], [-100], "negative"),
        ([1, 1], [0, 2], "two different"),
        ([1], ["cat"], "class numbers"),
        ([True, False], [0, 1], "mask"),
    ],
)
def test_bad_corrections_are_refused_and_change_nothing(index, true, cause):
    model, criterion, x, y = setup("bank")
    train(model, criterion, x, y, 3)
    before = snapshot(criterion)
    with pytest.raises((ValueError, TypeError), match=cause):
        criterion.verify(index, true)
    assert_same(before, criterion.state_dict())


def test_a_net_with_verified_rows_needs_the_index():
    model, criterion, x, y = setup("net")
    criterion.verify([0], [1])
    with pytest.raises(ValueError, match="index=i"):
        criterion(model(x), y, inputs=x)


def test_rows_that_training_has_not_reached_are_not_reported_as_right():
    model, criterion, x, y = setup("bank")
    train(model, criterion, x, y, 4)
    table = criterion.suspects()
    assert table.assessed.sum() == 128
    np.testing.assert_allclose(table.confidence[~table.assessed], table.confidence[table.assessed].mean(), atol=0.01)


@pytest.mark.parametrize(("rate", "quantile"), [(0.1, 0.84), (0.9, 0.16), (0.5, None)])
def test_confidences_move_in_log_odds_only_as_far_as_the_verified_rate_demands(rate, quantile):
    wrong, belief = np.linspace(0.01, 0.99, 99), scipy.stats.beta(200 * rate + 0.5, 200 * (1 - rate) + 0.5)
    moved, interval = match_rate(np.append(wrong, np.nan), rate, 200)
    assert np.isnan(moved[-1]) and np.ptp(logit(moved[:-1]) - logit(wrong)) < 1e-9
    assert moved[:-1].mean() == pytest.approx(0.5 if quantile is None else belief.ppf(quantile))
    assert interval == pytest.approx(belief.interval(0.95))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_transition_matrix_and_the_sum_of_the_confidences_match_the_noise(kind):
    (x, true), model = blobs(3600), mlp()
    given = torch.multinomial(T3[true], 1, generator=torch.Generator().manual_seed(0))[:, 0]
    trusted, x, true, given = TensorDataset(x[3000:], true[3000:], given[3000:]), x[:3000], true[:3000], given[:3000]
    criterion = build(kind, model, trusted, given)
    train(model, criterion, x, given, 200, 64)
    np.testing.assert_allclose(criterion.transition_matrix, T3, atol=0.08)
    assert suspects(kind, criterion, x, given).confidence.sum() == pytest.approx(int((given != true).sum()), rel=0.1)
