"""Turn counts into a transition matrix, borrowing from a prior only as far as the counts agree with it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .matrix import normalise_counts


def shrink(counts: NDArray[Any], prior: NDArray[Any]) -> NDArray[np.float64]:
    """The James-Stein rule: the prior's weight is the share of its distance from the counts that chance explains."""
    totals = counts.sum(1, keepdims=True)
    found = counts / np.maximum(totals, 1e-12)
    middle = (counts + prior) / (totals + 1)
    chance = (middle * (1 - middle)).sum(1, keepdims=True) / np.maximum(totals, 1e-12)
    distance = np.square(found - prior).sum(1, keepdims=True)
    weight = np.minimum(chance / np.maximum(distance, 1e-12), 1)
    return np.where(totals > 0, found + weight * (prior - found), prior)


def smooth_counts(counts: NDArray[Any]) -> NDArray[np.float64]:
    """Draw each class's noise rate towards the overall one, and its wrong labels towards an even spread."""
    classes, eye = len(counts), np.eye(len(counts))
    wrong = counts * (1 - eye)
    split = np.stack([counts.diagonal(), wrong.sum(1)], 1)
    rates = shrink(split, np.broadcast_to(split.sum(0) / max(split.sum(), 1), split.shape))
    matrix = rates[:, :1] * eye + rates[:, 1:] * shrink(wrong, (1 - eye) / (classes - 1))
    return normalise_counts(matrix)


def add_trusted(matrix: NDArray[Any], anchors: NDArray[Any], trusted: NDArray[Any]) -> NDArray[np.float64]:
    """Blend in verified counts. They are unbiased, so anchors keep their weight only where the two agree."""
    pooled = normalise_counts(matrix * anchors[:, None] + trusted)
    return shrink(trusted, np.where((anchors + trusted.sum(1) > 0)[:, None], pooled, matrix))
