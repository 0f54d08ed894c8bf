"""The default method's noise model, against planted noise and float64 oracles."""

import pytest
import torch
from scipy.special import log_softmax
from support import T3, draw, normal
from torch.nn import functional as F

import labelnoise_toolkit as lt
from labelnoise_toolkit.relabel.anchors import read_rows
from labelnoise_toolkit.relabel.noise import ClassNoise


def test_hard_clean_labels_are_not_taken_for_noise():
    scores, noise = 4 * normal(20_000, 3), ClassNoise(0.35)
    noise.fit(scores, draw(scores.softmax(1)))
    assert noise.disagreement > 0.12 and noise.columns.diagonal().exp().min() > 0.98


@pytest.mark.parametrize("rate", [0, 0.3])
def test_a_weak_models_errors_are_not_taken_for_noise_but_noise_is(rate):
    scores, noise = 1.7 * normal(4000, 10), ClassNoise(0.35)
    labels = lt.UniformNoiser(rate, 0).corrupt(draw(scores.softmax(1)))
    noise.fit(scores, labels)
    found = 1 - noise.matrix(10).diagonal().mean()
    assert noise.disagreement > 0.45 and (found > rate if rate else found < noise.disagreement / 3)


def test_the_floor_is_how_often_a_label_names_a_ruled_out_class():
    scores, labels = 3 * normal(400, 6), torch.arange(400) % 6
    log_probs = log_softmax(scores.numpy(), 1)
    ruled_out = log_probs.argsort(0).argsort(0) < 100
    assert read_rows(scores, labels).floor == pytest.approx(4 * ruled_out[range(400), labels].mean())


def test_the_noise_model_recovers_t_from_anchors_and_gives_its_columns():
    true, noise = torch.arange(30_000) % 3, ClassNoise(0.5)
    labels, scores = draw(T3[true]), 4 * F.one_hot(true) + normal(30_000, 3)
    noise.fit(scores, labels.where(torch.arange(30_000) % 7 > 0, -100))
    likelihood = noise.log_likelihood(torch.tensor([0, 1, 2, -100]), scores[:4]).exp()
    torch.testing.assert_close(likelihood, torch.cat([T3.T, torch.ones(1, 3)]), rtol=0, atol=0.02)
    assert likelihood.min() > 0 and noise.disagreement == pytest.approx(1 - T3.diag().mean().item(), abs=0.01)


def test_many_classes_get_one_noise_rate_and_no_matrix():
    true, noise = torch.arange(2200) % 1100, ClassNoise(0.5)
    labels, scores = lt.UniformNoiser(0.3, 0).corrupt(true), 9 * F.one_hot(true) + normal(2200, 1100)
    columns = torch.tensor(lt.uniform_matrix(1100, 0.3)).T
    noise.fit(scores, labels)
    torch.testing.assert_close(noise.log_likelihood(labels, scores).softmax(1), columns[labels], rtol=0, atol=0.03)
    from_trusted = noise.fit_with_trusted(scores, true, true, labels, len(true))
    torch.testing.assert_close(from_trusted.softmax(1), columns[labels], rtol=0, atol=1e-3)
    assert max(value.numel() for value in noise.state_dict().values()) == 1100


def test_skewed_trusted_rows_give_t_and_the_training_rows_own_class_shares():
    shares, noise = torch.tensor([0.2, 0.5, 0.3], dtype=torch.float64), ClassNoise(0.5)
    labels, true = draw(T3[draw(shares.expand(30_000, 3))], 1), draw(torch.tensor([0.5, 0.3, 0.2]).expand(9000, 3))
    first_given = draw(T3[true], 2)
    held_out = noise.fit_with_trusted(normal(30_000, 3), labels, true, first_given, len(true))
    torch.testing.assert_close(held_out.exp(), T3.T[first_given], rtol=0, atol=0.04)
    torch.testing.assert_close(noise.class_shares, shares, rtol=0, atol=0.05)
