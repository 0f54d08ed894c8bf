"""The probability that each label is wrong, and bounds on how many are."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize
from scipy.special import betaincinv, expit, logit

from ._arrays import UNLABELLED

_LEAST_VERIFIED = 10
_MOST_CLASS_TERMS = 200
# For the intercept, the three slopes, and each given label's offset.
_PRIOR_SPREADS = (0.4, 0.1, 0.05, 0.05, 0.05), (5, 0.5, 0.05, 0.05, 0.1), (5, 0.5, 0.3, 0.5, 1)


class Opinions(NamedTuple):
    """What is known of each row before anything is verified.

    Attributes:
        likeliest: Its likeliest class, without its label.
        rival: Its likeliest class other than the label.
        wrong: How likely the noise model finds it that the label is wrong.
        doubt: That model's probability for the other classes, before it sees the label.
        raw_doubt: The same from the probabilities that it started from.
    """

    likeliest: NDArray[np.intp]
    rival: NDArray[np.intp]
    wrong: NDArray[np.float64]
    doubt: NDArray[np.float64]
    raw_doubt: NDArray[np.float64]


class Assessment(NamedTuple):
    suggested: NDArray[np.intp]
    wrong: NDArray[np.float64]
    interval: tuple[float, float]


def hear(prior: NDArray[Any], likelihood: NDArray[Any], raw: NDArray[Any], given: NDArray[Any]) -> Opinions:
    """``prior`` and ``likelihood`` are a noise model's, and ``raw`` holds the probabilities that it started from."""
    own = np.arange(len(given)), given
    joint = prior * likelihood + np.finfo(prior.dtype).tiny
    right, joint[own] = joint[own], 0
    wrong, doubt = np.einsum("ij->i", joint).astype(np.float64), 1 - prior[own].astype(np.float64)
    return Opinions(prior.argmax(1), joint.argmax(1), wrong / (wrong + right), doubt, (1 - raw[own]).clip(0))


def assess(opinions: Opinions, given: NDArray[Any], true: NDArray[Any]) -> Assessment:
    """``true`` holds each row's verified class, or -100."""
    likeliest, rival, wrong, doubt, raw_doubt = opinions
    # A mistake on a hard row looks like a right label on one, so the noise model counts none. Real labels have many.
    # Doubt therefore sets a floor under the total, though alone it never makes a label likelier wrong than right.
    shortfall, doubt = max(np.sum(0.5 * doubt**2 - wrong), 0), (doubt + raw_doubt) / 2
    hard = 0.5 * doubt**2 * (1 - wrong)
    bounds = max(0.85 * wrong.mean() - 0.005, 0), np.maximum(wrong, doubt).mean()
    low, high = (float(r + side * 2 * np.sqrt(r * (1 - r) / len(given))) for r, side in zip(bounds, (-1, 1)))
    wrong = wrong + hard * min(shortfall / (hard.sum() + 1e-12), 1)
    verified = true != UNLABELLED
    if spans_the_ranking(wrong, verified):
        wrong, (low, high) = _recalibrate(wrong, doubt, given, true)
    suggested = np.where((likeliest != given) | (wrong > 0.5), rival, given)
    wrong = np.where(verified, true != given, wrong)
    rate = wrong.mean()
    return Assessment(suggested, wrong, (float(np.clip(low, 0, rate)), float(np.clip(high, rate, 1))))


def match_rate(wrong: NDArray[Any], rate: float, rows: int) -> tuple[NDArray[np.float64], tuple[float, float]]:
    """Add one number to all log-odds, as little as brings their mean within a standard error of ``rate``.

    That was counted on ``rows`` verified rows. Also return its 95% interval. A NaN stays one.
    """
    errors = rate * rows
    low, least, most, high = betaincinv(errors + 0.5, rows - errors + 0.5, [0.025, 0.16, 0.84, 0.975])
    odds = logit(wrong.clip(1e-15, 1 - 1e-15))
    known = odds[~np.isnan(odds)]
    if len(known) and not least <= (mean := expit(known).mean()) <= most:
        wrong = expit(odds + brentq(lambda shift: expit(known + shift).mean() - np.clip(mean, least, most), -80, 80))
    return wrong, (float(low), float(high))


def spans_the_ranking(wrong: NDArray[Any], verified: NDArray[np.bool_]) -> bool:
    """Rows that were verified for being suspects say nothing about the foot of the list."""
    return bool((wrong[verified] <= np.median(wrong)).sum() >= _LEAST_VERIFIED)


def _recalibrate(
    wrong: NDArray[Any], doubt: NDArray[Any], given: NDArray[Any], true: NDArray[Any]
) -> tuple[NDArray[np.float64], tuple[float, float]]:
    """A Bayesian logistic regression of the verified rows' errors, which starts from ``wrong``, and its 95% interval.

    Of three priors, the rows choose whether to move little, to move the total, or to reorder the list as well.
    """
    start, verified = logit(wrong.clip(1e-6, 1 - 1e-6)), true != UNLABELLED
    terms = np.stack([start, logit(doubt.clip(1e-6, 1 - 1e-6)), np.log(doubt + 0.02)], 1)
    terms = np.c_[np.ones(len(start)), terms - terms.mean(0)]
    group = given if given.max() < _MOST_CLASS_TERMS else np.zeros_like(given)
    design, errors = np.c_[terms[verified], np.eye(group.max() + 1)[group[verified]]], true != given
    priors = [np.append(spreads[:4], np.full(group.max() + 1, spreads[4])) for spreads in _PRIOR_SPREADS]
    fits = [_regress(start[verified], design, errors[verified], spreads) for spreads in priors]
    best = min(fits, key=lambda fit: fit[0])[1]

    def predict(point: NDArray[Any], rows: Any) -> NDArray[np.float64]:
        return expit(start[rows] + terms[rows] @ point[:4] + point[4:][group[rows]])

    rng = np.random.default_rng(0)
    rows = rng.permutation(len(start))[:10_000]
    rates = [
        np.where(verified[rows], errors[rows], rng.random(len(rows)) < predict(point, rows)).mean()
        for point in rng.multivariate_normal(*fits[-1][1:], 300, method="cholesky")
    ]
    low, high = np.quantile(rates, [0.025, 0.975])
    # With few errors among them that normal approximation is too wide, and their plain count is the better bound.
    count = errors[verified].sum()
    return predict(best, slice(None)), (low, min(high, betaincinv(count + 1, verified.sum() - count + 1e-9, 0.99)))


def _regress(
    start: NDArray[Any], design: NDArray[Any], errors: NDArray[Any], spreads: NDArray[Any]
) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
    """Laplace's approximation to the log loss of the data under this prior, and to the weights' mean and covariance."""
    design = design * spreads

    def cost(point: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        odds = start + design @ point
        loss = np.logaddexp(0, np.where(errors, -odds, odds)).sum() + point @ point / 2
        return loss, design.T @ (expit(odds) - errors) + point

    found = minimize(cost, np.zeros(len(spreads)), jac=True, method="L-BFGS-B")
    fitted = expit(start + design @ found.x)
    curvature = (design.T * (fitted * (1 - fitted))) @ design + np.eye(len(spreads))
    covariance = np.linalg.inv(curvature) * np.outer(spreads, spreads)
    return found.fun + np.linalg.slogdet(curvature)[1] / 2, found.x * spreads, covariance
