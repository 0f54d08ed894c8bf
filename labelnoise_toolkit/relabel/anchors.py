"""Estimate the noise from the model's scores alone, without taking the model's own errors for noise.

*Anchors*, the rows that the model is surest of, miss the noise on ambiguous rows; all rows count the model's errors as
noise too. The estimate moves from the first count to the second by the share of the disagreement that anchors confirm.

A weak model errs even on its anchors, so that estimate is then cut down to what one of two signs can vouch for:

- The *floor*: how often a label names a class that the model rules out for its row. Even a weak model hardly ever rules
  out the true class, but noise lands there. It vouches for four times as much noise, since people's mistakes mostly
  land on likelier classes.
- *Flatness*: a class's disagreement on its anchors over that on all its rows. The model's errors fall as it gets surer,
  and noise does not. It vouches for the share ``flatness ** 4``, and finds noise that only swaps similar classes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import to_numpy
from ..transition.anchors import count_anchors, surest_share
from ..transition.matrix import count_pairs
from ..transition.shrinkage import smooth_counts

type Array = NDArray[np.float64]

_PRIOR_ROWS = 0.1  # right and wrong labels a class that are counted unseen, so that no label is impossible
_RULED_OUT = 0.25  # a class is ruled out for this share of the rows, those on which it is least likely
_QUANTILE_ROWS = 512
_FLOOR_FACTOR, _FLATNESS_POWER, _LEAST_SHARE = 4, 4, 1e-3


class Rows(NamedTuple):
    """Labelled rows, on the host. ``margin`` is the lead of the predicted class, and ``shares`` are the labels'."""

    predicted: NDArray[np.intp]
    margin: Array
    given: NDArray[np.intp]
    shares: Array
    floor: float


def read_rows(scores: Tensor, labels: Tensor) -> Rows:
    """This is where a refit waits for the device's results."""
    classes, top, own = scores.shape[1], scores.topk(2), labels.clamp(min=0)
    sample = scores[:: len(scores) // _QUANTILE_ROWS + 1].log_softmax(1)
    bounds = sample.sort(0).values[int(_RULED_OUT * len(sample))]
    ruled_out = scores.gather(1, own[:, None])[:, 0] - scores.logsumexp(1) < bounds[own]
    columns = [top.indices[:, 0], top.values[:, 0] - top.values[:, 1], labels, ruled_out]
    table = to_numpy(torch.stack([column.to(scores) for column in columns], 1))
    predicted, margin, given, struck = table[table[:, 2] >= 0].T
    shares = (np.bincount(given.astype(int), minlength=classes) + 1) / (len(given) + classes)
    floor = struck.sum() / max(len(given), 1) / _RULED_OUT
    return Rows(predicted.astype(int), margin, given.astype(int), shares, floor)


def matrix_from_anchors(rows: Rows, share: float) -> Array:
    classes, eye = len(rows.shares), np.eye(len(rows.shares))
    sure = smooth(count_anchors(surest_share(rows.predicted, rows.margin, classes, share), rows.given))
    overall = smooth(count_pairs(rows.predicted, rows.given, classes))
    T = sure + min((classes - sure.trace()) / (classes - overall.trace()), 1) * (overall - sure)
    vouched = _vouched_share(1 - T.diagonal(), (1 - sure.diagonal()) / (1 - overall.diagonal()), rows.floor)
    return eye + vouched[:, None] * (T - eye)


def rate_from_anchors(rows: Rows, share: float) -> float:
    wrong = rows.predicted != rows.given
    (anchors,) = surest_share(np.zeros_like(rows.predicted), rows.margin, 1, share)  # the surest of all classes
    sure, overall = ((part.sum() + _PRIOR_ROWS) / (len(part) + 2 * _PRIOR_ROWS) for part in (wrong[anchors], wrong))
    rate = sure + min(sure / overall, 1) * (overall - sure)
    return float(rate * _vouched_share(rate, sure / overall, rows.floor))


def smooth(counts: Array) -> Array:
    eye = np.eye(len(counts))
    return smooth_counts(counts + _PRIOR_ROWS * (eye + (1 - eye) / (len(counts) - 1)))


def _vouched_share(noise: Any, flatness: Any, floor: float) -> Array:
    return np.maximum(_FLOOR_FACTOR * floor / noise, flatness**_FLATNESS_POWER).clip(_LEAST_SHARE, 1)
