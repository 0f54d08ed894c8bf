"""The noise model: how a true class turns into a given label."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import to_numpy
from .._state import Stateful, is_set, unset
from ..meta.values import face_value
from ..transition.anchors import count_anchors, surest_share
from ..transition.matrix import count_pairs
from ..transition.shrinkage import smooth_counts

Array = NDArray[np.float64]

_MOST_CLASSES = 1024  # with more, a refit has under four rows a class, and T would take more memory than the model
_FOLDS = 4
_PRIOR_ROWS = 0.1  # right and wrong labels a class that are counted unseen, so that no label is impossible
_ANCHORS_WORTH = 2  # trusted rows a class; enough to speak for a class that has none
_SHARE_ITERATIONS = 10  # EM stops early, which leaves alone the shares that a near-singular T cannot tell


class _Rows(NamedTuple):
    """Labelled rows, on the host. ``margin`` is the lead of the predicted class, and ``shares`` are the labels'."""

    predicted: NDArray[np.intp]
    margin: Array
    given: NDArray[np.intp]
    shares: Array


class ClassNoise(Stateful):
    """``P(label j | class c) = T[c, j]``. The rest of the method knows labels only through this.

    ``T`` is counted on trusted rows that keep their given label. Failing those, it lies between two counts of predicted
    class against label. Anchors, the rows that the model is surest of, miss the noise on ambiguous rows; all rows count
    the model's errors as noise too. It moves from the first to the second by the share of the disagreement that the
    anchors confirm, which is near 0 on clean labels.

    With over 1,024 classes, ``T`` is uniform noise at one rate, which is estimated likewise.

    Attributes:
        label_shares: Of each given label among recent rows.
        class_shares: Of each true class, as far as trusted rows can tell; else the same.
        disagreement: The share of recent labels that are not the predicted class.
    """

    saved = ("columns", "rate", "label_shares", "class_shares", "disagreement")

    def __init__(self, anchor_share: float) -> None:
        super().__init__()
        self.anchor_share = anchor_share
        self.columns = unset()  # row j is log T[:, j], and a last row of zeros serves unlabelled units
        self.rate = unset()  # in its place, with many classes
        self.label_shares, self.class_shares, self.disagreement = unset(), unset(), unset()

    def log_likelihood(self, labels: Tensor, like: Tensor) -> Tensor:
        """``log P(label | class)`` for each unit and class. It is flat until the first fit."""
        if is_set(self.rate):
            return _uniform_log_likelihood(face_value(labels, like), self.rate)
        if not is_set(self.columns):
            return torch.zeros_like(like)
        return self.columns.index_select(0, labels.where(labels >= 0, len(self.columns) - 1)).to(like)

    def face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        """The likelihood if there were no noise, scaled to sum to 1; zeros for an unlabelled unit."""
        return face_value(labels, like)

    def fit(self, scores: Tensor, labels: Tensor) -> None:
        """Estimate ``T`` from the anchors of class scores that have not memorised ``labels``."""
        rows = self._read(scores, labels)
        if scores.shape[1] > _MOST_CLASSES:
            self.rate = _upload(np.array(_rate_from_anchors(rows, self.anchor_share)), scores)
        else:
            self._store(_matrix_from_anchors(rows, self.anchor_share), scores)

    def fit_with_trusted(self, scores: Tensor, labels: Tensor, true: Tensor, given: Tensor) -> Tensor:
        """Estimate ``T`` from trusted rows' labels. Return their log-likelihoods, each from the other folds' ``T``."""
        recent, labelled = self._read(scores, labels), given >= 0
        if scores.shape[1] > _MOST_CLASSES:
            wrong = (true != given)[labelled].sum().item() + _ANCHORS_WORTH * _rate_from_anchors(
                recent, self.anchor_share
            )
            self.rate = _upload(np.array(wrong / (labelled.sum().item() + _ANCHORS_WORTH)), scores)
            return self.log_likelihood(given.to(scores.device), scores)  # one rate is too few numbers to overfit
        anchors, label_shares = _matrix_from_anchors(recent, self.anchor_share), recent.shares
        classes, true_array, given_array = len(anchors), to_numpy(true), to_numpy(given)
        folds = [np.flatnonzero(labelled)[fold::_FOLDS] for fold in range(_FOLDS)]
        counts = [count_pairs(true_array[rows], given_array[rows], classes) for rows in folds]
        total, held_out = sum(counts, _ANCHORS_WORTH * anchors), np.zeros((len(true), classes))
        for rows, own in zip(folds, counts):
            held_out[rows] = np.log(_smooth(total - own).T[given_array[rows]])
        # What each label turned out to mean gives the shares, if the trusted rows are a fair sample. If they are not,
        # EM solves ``shares @ T = label_shares``, which their skew does not affect but T's sampling error does.
        T, shares = _smooth(total), label_shares @ _smooth(total.T)
        for _ in range(0 if _is_fair_sample(total.sum(0), label_shares) else _SHARE_ITERATIONS):
            shares = shares * (T @ (label_shares / (shares @ T)))
        self._store(T, scores)
        self.adopt(_upload(shares, scores))
        return _upload(held_out, scores)

    def adopt(self, class_shares: Tensor) -> None:
        """Take the true class shares from other evidence than the labels."""
        self.class_shares = class_shares

    def _read(self, scores: Tensor, labels: Tensor) -> _Rows:
        """Note the rows' label shares and disagreement. This is where a refit waits for the device's results."""
        classes, top = scores.shape[1], scores.topk(2)
        columns = [top.indices[:, 0].to(scores), top.values[:, 0] - top.values[:, 1], labels.to(scores)]
        table = to_numpy(torch.stack(columns, 1))
        predicted, margin, given = table[table[:, 2] >= 0].T
        shares = (np.bincount(given.astype(int), minlength=classes) + 1) / (len(given) + classes)
        self.label_shares, self.class_shares = _upload(shares, scores), _upload(shares, scores)
        self.disagreement = _upload(np.array(np.sum(predicted != given) / max(len(given), 1)), scores)
        return _Rows(predicted.astype(int), margin, given.astype(int), shares)

    def _store(self, T: Array, like: Tensor) -> None:
        self.columns = _upload(np.vstack([np.log(T.T), np.zeros(len(T))]), like)


def _matrix_from_anchors(rows: _Rows, share: float) -> Array:
    classes = len(rows.shares)
    sure = _smooth(count_anchors(surest_share(rows.predicted, rows.margin, classes, share), rows.given))
    overall = _smooth(count_pairs(rows.predicted, rows.given, classes))
    return sure + min((classes - sure.trace()) / (classes - overall.trace()), 1) * (overall - sure)


def _rate_from_anchors(rows: _Rows, share: float) -> float:
    wrong = rows.predicted != rows.given
    (anchors,) = surest_share(np.zeros_like(rows.predicted), rows.margin, 1, share)  # the surest of all classes
    sure, overall = ((part.sum() + _PRIOR_ROWS) / (len(part) + 2 * _PRIOR_ROWS) for part in (wrong[anchors], wrong))
    return sure + min(sure / overall, 1) * (overall - sure)


def _uniform_log_likelihood(given: Tensor, rate: Tensor) -> Tensor:
    """Up to a constant for each row, which leaves the posterior as it is."""
    return given * ((1 - rate) * (given.shape[1] - 1) / rate).log().clamp(min=0)


def _is_fair_sample(counts: Array, shares: Array) -> bool:
    """Whether counts are within twice the distance from ``shares`` that sampling error would put them."""
    return bool(np.square(counts / counts.sum() - shares).sum() < 2**2 * (shares @ (1 - shares)) / counts.sum())


def _upload(array: Array, like: Tensor) -> Tensor:
    return torch.tensor(array, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)


def _smooth(counts: Array) -> Array:
    eye = np.eye(len(counts))
    return smooth_counts(counts + _PRIOR_ROWS * (eye + (1 - eye) / (len(counts) - 1)))
