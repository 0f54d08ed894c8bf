"""The Gaussian process and the pool that weighs the evidence, against float64 oracles."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from support import T3, draw, normal
from torch.nn import functional as F

import labelnoise_toolkit as lt
from labelnoise_toolkit.relabel.gaussian_process import GaussianProcess, Prediction
from labelnoise_toolkit.relabel.pool import Calibration, Pool, fit_weights


@pytest.mark.parametrize("widths", [(5, 20, 4), (4,)])
def test_the_gaussian_process_and_its_left_out_predictions(widths):
    features = [normal(14, width, seed=width) for width in widths]
    true, labels = (F.one_hot(torch.arange(14) % count, 3).double() for count in (3, 2))
    layers = [F.normalize(layer) if layer.shape[1] >= 16 else layer for layer in features]
    layers = [(x - x[:12].mean(0)) / (x[:12] - x[:12].mean(0)).square().sum(1).mean().sqrt() for x in layers]
    near, early = (-torch.cdist(layers[-1], layers[-1]).square() / 2).exp(), layers[:-1] or layers
    terms = near + 1.5 * sum(x @ x.T for x in early) / len(early), 0.7 * near * (labels @ labels.T)

    def oracle(known, rows):
        system = sum(terms)[known][:, known] + 0.5 * torch.eye(len(known))
        return Prediction(*(5 * k[rows][:, known] @ torch.linalg.solve(system, true[known] - 1 / 3) for k in terms))

    process = GaussianProcess(lt.RelabelConfig(kernel_noise=0.5, linear_kernel=1.5, local_kernel=0.7))
    left_out = process.fit([layer[:12] for layer in features], true[:12], labels[:12])
    new = process.predict([layer[12:] for layer in features], labels[12:])
    torch.testing.assert_close(new, oracle(list(range(12)), [12, 13]))
    for row in range(12):
        expected = oracle([other for other in range(12) if other != row], [row])
        torch.testing.assert_close([term[[row]] for term in left_out], list(expected))


@pytest.mark.parametrize("noisy", [False, True])
def test_the_pools_weights_are_the_optimum(noisy):
    sources, prior = [normal(500, 3, seed=seed) for seed in range(3)], np.array([1.0, 0, 1])
    true = draw((2 * sources[0] + 0.5 * sources[1]).softmax(1))
    likelihood = (T3.T[draw(T3[true], 1)] if noisy else F.one_hot(true).double()).log()

    def cost(weights):
        log_probs = log_softmax(np.stack(sources, 2) @ weights, 1)
        return -logsumexp(log_probs + likelihood.numpy(), 1).sum() + 1.5 * np.square(weights - prior).sum()

    found = fit_weights(sources, likelihood, torch.tensor(prior)).numpy()
    assert cost(found) < minimize(cost, prior).fun + 0.5 < cost(prior) - 20  # half a nat is one standard error


@pytest.mark.parametrize("useful", [False, True])
def test_trusted_rows_gain_only_if_they_know_more_than_the_model_whatever_their_class_shares(useful):
    model, extra, pool = normal(2000, 3), normal(2000, 3, seed=1), Pool()
    true = F.one_hot(draw((model + 2 * useful * extra + torch.tensor([1, 0, 0])).softmax(1))).double()
    rows = Calibration(true, model, Prediction(extra, 0 * extra), None)
    gain, *_ = pool.fit_to_trusted(rows, torch.full((3,), 1 / 3).double(), 1.0)
    assert gain > 0.2 if useful else gain < 0.005
    assert pool.named_weights.shared == pytest.approx(2 * useful, abs=0.4)


@pytest.mark.parametrize("right", [0, 1])
def test_the_class_shares_that_made_the_scores_are_told_from_the_other_guess(right):
    guesses = torch.tensor([[1 / 3] * 3, [0.7, 0.2, 0.1]], dtype=torch.float64)
    true, behind = (F.one_hot(draw(shares.expand(900, 3))).double() for shares in (guesses[1], guesses[right]))
    rows = Calibration(true, 2 * (2 * true + normal(900, 3)), None, None)
    found = Pool().likelier_shares(2 * (2 * behind + normal(900, 3, seed=1)), rows, *guesses, 0.05)
    assert torch.equal(found, guesses[right])


def test_balancing_gives_the_wanted_class_shares():
    model, pool, shares = normal(5000, 3) + torch.tensor([3, 0, 0]), Pool(), torch.tensor([0.2, 0.3, 0.5]).double()
    pool.balance(model, shares)
    torch.testing.assert_close(pool.logits(model, None, 0 * model).softmax(1).mean(0), shares, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shift", [0, -4])
def test_without_trusted_rows_only_a_dying_class_is_lifted(shift):
    model, pool = normal(5000, 3) + torch.tensor([shift, 0, 0]), Pool()
    pool.keep_alive(model, torch.tensor([0.2, 0.6, 0.2]).double())
    wanted = model.softmax(1).mean(0).maximum(torch.tensor([0.1, 0.3, 0.1]))
    found = pool.logits(model, None, 0 * model).softmax(1).mean(0)
    torch.testing.assert_close(found, wanted / wanted.sum(), rtol=0, atol=1e-3)


def test_held_out_rows_keep_the_models_weight_from_following_its_own_targets():
    scores, held_out = 2 * normal(4096, 3), torch.arange(4096) % 8 == 0
    drawn = torch.multinomial(scores.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    likelihood, pool = torch.eye(3)[drawn.where(held_out, scores.argmax(1))].clamp(min=1e-6).log().to(scores), Pool()
    for _ in range(3):
        pool.fit_to_given(scores, likelihood, held_out)
    assert pool.weights[0].item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("rate", "fitted"), [(1e-4, 0.7), (0.15, 0.7), (0.4, 0.7), (0.4, 3.0)])
def test_the_models_weight_has_a_floor_that_grows_with_the_noise(rate, fitted):
    scores, pool, T = 3 * normal(2000, 4), Pool(), lt.uniform_matrix(4, rate)
    labels = lt.UniformNoiser(rate, 0).corrupt(draw(scores.softmax(1)))
    labelled = torch.arange(2000) % 4 > 0
    given, likelihood = (
        rows * labelled[:, None] for rows in (F.one_hot(labels).double(), torch.tensor(T.T)[labels].log())
    )
    pool.weights[0] = fitted
    pool.sharpen(scores, likelihood, given, 1.5, 0.2)
    joint = np.exp(fitted * scores.numpy()) * T.T[labels]
    wrong = 1 - (joint[np.arange(2000), labels] / joint.sum(1))[labelled].mean()
    assert pool.weights[0].item() == pytest.approx(max(fitted, 1.5 * min(wrong / 0.2, 1)))
    assert (pool.weights[0].item() > fitted + 0.1) == (rate > 0.1 and fitted < 1.5)
