"""The noise model: how a true class turns into a given label."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from .._arrays import to_numpy
from .._state import Stateful, is_set, unset
from ..meta.values import face_value
from ..transition.matrix import count_pairs
from .anchors import Array, Rows, matrix_from_anchors, rate_from_anchors, read_rows, smooth

MOST_CLASSES = 1024  # with more, a refit has under four rows a class, and T would take more memory than the model
POSITIONS_PER_ROW = 8  # a row's positions are alike, and mostly background, so this many count as one row
_FOLDS = 4
_LEAST_KNOWN = 1e-6  # so that no label is impossible
_ANCHORS_WORTH = 2  # trusted rows a class; enough to speak for a class that has none
_SHARE_ITERATIONS = 10  # EM stops early, which leaves alone the shares that a near-singular T cannot tell


class ClassNoise(Stateful):
    """``P(label j | class c) = T[c, j]``. The rest of the method knows labels only through this.

    Unless it is ``known``, ``T`` is counted on trusted rows that keep their given label, and failing those on anchors.

    With over 1,024 classes, ``T`` is uniform noise at one rate, which is estimated likewise.

    Attributes:
        label_shares: Of each given label among recent rows.
        class_shares: Of each true class, as far as trusted rows can tell; else the same.
        disagreement: The share of recent labels that are not the predicted class.
    """

    suffix: ClassVar[str] = ""  # of the method's name in saved state
    positions_per_row = POSITIONS_PER_ROW
    saved: ClassVar[tuple[str, ...]] = ("columns", "rate", "label_shares", "class_shares", "disagreement")

    def __init__(self, anchor_share: float, known: Array | None = None) -> None:
        super().__init__()
        self.anchor_share = anchor_share
        self.known = None if known is None else known.clip(min=_LEAST_KNOWN)
        self.columns = unset()  # row j is log T[:, j], and a last row of zeros serves unlabelled units
        self.rate = unset()  # in its place, with many classes
        self.label_shares, self.class_shares, self.disagreement = unset(), unset(), unset()

    def check_classes(self, classes: int) -> None:
        if self.known is not None and len(self.known) != classes:
            raise ValueError(f"transition has {len(self.known)} classes, and the logits {classes}. Pass one that fits.")

    def labels_of(self, index: Tensor, labels: Tensor) -> Tensor:
        """What the other methods here take as the labels of these rows of a bank."""
        return labels

    def labels_at(self, place: Tensor, labels: Tensor) -> Tensor:
        """Likewise, for labels that have these positions in their rows."""
        return labels

    def expect(self, shape: torch.Size) -> None:
        """Called with the shape of a target that has many labels a row. Raise ValueError if it will not do."""

    def start(self, like: Tensor) -> None:
        """Called before anything is read from a training batch, with its logits."""

    def log_likelihood(self, labels: Tensor, like: Tensor) -> Tensor:
        """``log P(label | class)`` for each unit and class. It is flat until the first fit."""
        if is_set(self.rate):
            return _uniform_log_likelihood(face_value(labels, like), self.rate)
        if not is_set(self.columns):
            return torch.zeros_like(like)
        return self.columns[labels.clamp(min=-1)].to(like)

    def matrix(self, classes: int) -> Tensor | None:
        """``T``, once it has been fitted."""
        if is_set(self.rate):
            return (self.rate / (classes - 1)).repeat(classes, classes).fill_diagonal_(1 - self.rate.item())
        return self.columns[:-1].T.exp() if is_set(self.columns) else None

    def overall_rate(self) -> float | None:
        """``1 - sum_c class_shares[c] * T[c, c]``, once both have been fitted."""
        if not is_set(self.class_shares):
            return None
        return float(self.rate if is_set(self.rate) else 1 - self.class_shares @ self.columns.diagonal().exp())

    def face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        """The likelihood if there were no noise, scaled to sum to 1; zeros for an unlabelled unit."""
        return face_value(labels, like)

    def fit(self, scores: Tensor, labels: Tensor) -> None:
        """Estimate ``T`` from the anchors of class scores that have not memorised ``labels``."""
        rows = self._read(scores, labels)
        if self.known is not None:
            self._store(self.known, scores)
        elif scores.shape[1] > MOST_CLASSES:
            self.rate = upload(np.array(rate_from_anchors(rows, self.anchor_share)), scores)
        else:
            self._store(matrix_from_anchors(rows, self.anchor_share), scores)

    def fit_with_trusted(self, scores: Tensor, labels: Tensor, true: Tensor, given: Tensor, rows: int) -> Tensor:
        """Estimate ``T`` from trusted labels. Return their log-likelihoods, each from the other folds' ``T``.

        ``rows`` is the number of examples that they come from.
        """
        if self.known is not None:
            self.fit(scores, labels)
            return self.log_likelihood(given.to(scores.device), scores)
        recent, labelled = self._read(scores, labels), given >= 0
        if scores.shape[1] > MOST_CLASSES:
            wrong = (true != given)[labelled].sum().item()
            wrong += _ANCHORS_WORTH * rate_from_anchors(recent, self.anchor_share)
            self.rate = upload(np.array(wrong / (labelled.sum().item() + _ANCHORS_WORTH)), scores)
            return self.log_likelihood(given.to(scores.device), scores)  # one rate is too few numbers to overfit
        anchors, label_shares = matrix_from_anchors(recent, self.anchor_share), recent.shares
        classes, true_array, given_array = len(anchors), to_numpy(true), to_numpy(given)
        folds = [np.flatnonzero(labelled)[fold::_FOLDS] for fold in range(_FOLDS)]
        worth = min(POSITIONS_PER_ROW * rows / len(true), 1)
        counts = [worth * count_pairs(true_array[fold], given_array[fold], classes) for fold in folds]
        total, held_out = sum(counts, _ANCHORS_WORTH * anchors), np.zeros((len(true), classes))
        for fold, own in zip(folds, counts):
            held_out[fold] = np.log(smooth(total - own).T[given_array[fold]])
        # What each label turned out to mean gives the shares, if the trusted rows are a fair sample. If they are not,
        # EM solves ``shares @ T = label_shares``, which their skew does not affect but T's sampling error does.
        T, shares = smooth(total), label_shares @ smooth(total.T)
        if not _is_fair_sample(total.sum(0) * min(rows / (worth * len(true)), 1), label_shares):
            shares = solve_shares(T, label_shares, shares)
        self._store(T, scores)
        self.adopt(upload(shares, scores))
        return upload(held_out, scores)

    def adopt(self, class_shares: Tensor) -> None:
        """Take the true class shares from other evidence than the labels."""
        self.class_shares = class_shares

    def _read(self, scores: Tensor, labels: Tensor) -> Rows:
        """Note the rows' label shares and disagreement."""
        rows = read_rows(scores, labels)
        self.label_shares, self.class_shares = upload(rows.shares, scores), upload(rows.shares, scores)
        self.disagreement = upload(np.array(np.sum(rows.predicted != rows.given) / max(len(rows.given), 1)), scores)
        return rows

    def _store(self, T: Array, like: Tensor) -> None:
        self.columns = upload(np.vstack([np.log(T.T), np.zeros(len(T))]), like)


def solve_shares(T: Array, label_shares: Array, start: Array) -> Array:
    """Class shares for which ``shares @ T`` is near ``label_shares``, by EM."""
    for _ in range(_SHARE_ITERATIONS):
        start = start * (T @ (label_shares / (start @ T)))
    return start


def _uniform_log_likelihood(given: Tensor, rate: Tensor) -> Tensor:
    """Up to a constant for each row, which leaves the posterior as it is."""
    return given * ((1 - rate) * (given.shape[1] - 1) / rate).log().clamp(min=0)


def _is_fair_sample(counts: Array, shares: Array) -> bool:
    """Whether counts are within twice the distance from ``shares`` that sampling error would put them."""
    return bool(np.square(counts / counts.sum() - shares).sum() < 2**2 * (shares @ (1 - shares)) / counts.sum())


def upload(array: Array, like: Tensor) -> Tensor:
    return torch.tensor(array, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)
