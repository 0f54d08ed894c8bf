"""Sharper scores for choosing anchors, from a linear model of the true class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import is_sparse
from .._scaling import Narrower

_MAX_WIDTH = 256
_MAX_FIT_ROWS = 50_000
_FOLDS = 3
_PRIOR_PRECISION = 10.0


def refine_scores(
    probs: NDArray[Any], labels: NDArray[Any], features: NDArray[Any] | None, T: NDArray[Any]
) -> NDArray[np.float32]:
    """Each row's margin for each class under a model that never saw the row's label.

    A model of noisy labels blurs the classes that the noise mixes. This one starts as a linear discriminant of the
    predicted classes, then maximises the likelihood of the given labels through ``T``. A prior holds it near the
    start, which is the better guess when the labels say little.
    """
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(labels))[:_MAX_FIT_ROWS]
    # Never both: the gap between cross-validated probabilities and their features reveals the held-out labels.
    x = np.log(np.maximum(probs, 1e-6)) if features is None else features
    if is_sparse(x):
        x = Narrower(x, _MAX_WIDTH)(x)
    x = np.hstack([_project(x, sample), np.ones((len(x), 1), np.float32)])
    predicted = probs[sample].argmax(1)
    for _ in range(4):  # each round forgets more of the label noise that the predictions were fitted to
        start = 0.5 * _discriminant(x[sample], predicted, len(T))
        predicted = (x[sample] @ start).argmax(1)
    likelihood = (T.T + 1e-3).astype(np.float32)
    fold, scores = rng.integers(_FOLDS, size=len(x)), np.empty((len(x), len(T)), np.float32)
    for held_out in range(_FOLDS):
        rows = sample[fold[sample] != held_out]
        scores[fold == held_out] = x[fold == held_out] @ _fit(x[rows], likelihood[labels[rows]], start)
    return scores - np.partition(scores, -2, axis=1)[:, -2:-1]


def _project(x: NDArray[Any], sample: NDArray[Any]) -> NDArray[np.float32]:
    """Whitened principal components of the standardised columns."""
    part = x[sample[:10_000]].astype(np.float64)
    mean, scale = part.mean(0), part.std(0)
    scale = np.where(scale > 1e-12, scale, 1)
    part = (part - mean) / scale
    if x.shape[1] <= _MAX_WIDTH:
        basis = np.eye(x.shape[1])
    else:  # one round of a randomised range finder
        basis = np.linalg.qr(part.T @ (part @ np.random.default_rng(0).normal(size=(x.shape[1], _MAX_WIDTH))))[0]
    part = part @ basis
    variances, axes = np.linalg.eigh(part.T @ part / len(part))
    whiten = (basis @ axes / np.sqrt(variances.clip(0) + 0.01) / scale[:, None]).astype(np.float32)
    blocks = np.array_split(x, len(x) // 65_536 + 1)
    return np.concatenate([(block - mean.astype(x.dtype)).astype(np.float32, copy=False) @ whiten for block in blocks])


def _discriminant(x: NDArray[Any], predicted: NDArray[Any], classes: int) -> NDArray[np.float32]:
    """Linear discriminant weights; the last column of ``x`` is the constant."""
    x, members = x[:, :-1], np.eye(classes, dtype=np.float32)[predicted]
    sizes = members.sum(0) + 1e-6
    means = members.T @ x / sizes[:, None]
    within = (x.T @ x - (means.T * sizes) @ means) / len(x)
    weight = np.linalg.solve(within + 0.05 * np.eye(len(within)), means.T)
    return np.vstack([weight, np.log(sizes / len(x)) - (means.T * weight).sum(0) / 2]).astype(np.float32)


def _fit(x: NDArray[Any], likelihood: NDArray[Any], start: NDArray[Any]) -> NDArray[np.float32]:
    """Accelerated gradient ascent. Whitened inputs bound the curvature, so a fixed step serves."""
    weight = ahead = start
    penalty = _PRIOR_PRECISION / max(len(x), 1)
    x, likelihood = np.ascontiguousarray(x.T), np.ascontiguousarray(likelihood.T)
    for step in range(40):
        logits = ahead.T @ x
        prior = np.exp(np.maximum(logits - logits.max(0), -30))
        posterior = prior * likelihood
        residual = posterior / posterior.sum(0) - prior / prior.sum(0)
        gradient = x @ residual.T / max(x.shape[1], 1) - penalty * (ahead - start)
        previous, weight = weight, ahead + gradient / (0.2 + penalty)
        ahead = weight + step / (step + 3) * (weight - previous)
    return weight
