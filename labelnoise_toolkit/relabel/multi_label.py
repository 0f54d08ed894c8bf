"""The noise model of multi-label data."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import to_numpy
from .._state import is_set
from ..meta.values import face_value
from .anchors import Array, matrix_from_anchors, read_rows
from .noise import MOST_CLASSES, ClassNoise, solve_shares, upload

_POOLED_WORTH = 20  # rows that all labels' matrix counts for, in each row of one label's
_NEARLY_CLEAN = np.array([[0.999, 0.001], [0.001, 0.999]])


class LabelNoise(ClassNoise):
    """``P(mark j on label k | truth c) = T[k, c, j]``, where a mark and a truth are 0 or 1.

    A unit is one label of one row, and what it was given is coded as ``2 * k + j``. Each label's matrix is estimated as
    `ClassNoise` estimates its one, and is drawn towards that of all labels together.
    """

    suffix = ", multi-label"

    def labels_at(self, place: Tensor, labels: Tensor) -> Tensor:
        return (2 * place + labels).where(labels >= 0, labels)

    def expect(self, shape: torch.Size) -> None:
        if is_set(self.columns) and len(self.columns) // 2 != shape[1]:
            raise ValueError(f"There are {shape[1]} labels, but were {len(self.columns) // 2}. Keep their number.")
        if shape[1] > MOST_CLASSES:
            raise ValueError(f"multi_label takes {MOST_CLASSES:,} labels, not {shape[1]:,}. Pass the commonest only.")
        self.positions_per_row = shape[1]

    def face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        return face_value((labels % 2).where(labels >= 0, labels), like)

    def matrix(self, classes: int) -> Tensor | None:
        return self.columns[:-1].view(-1, 2, 2).mT.exp() if is_set(self.columns) else None

    def overall_rate(self) -> float | None:
        return None

    def fit(self, scores: Tensor, labels: Tensor) -> None:
        self._keep(*self._from_anchors(scores, labels), scores)

    def fit_with_trusted(self, scores: Tensor, labels: Tensor, true: Tensor, given: Tensor, rows: int) -> Tensor:
        anchors, shares = self._from_anchors(scores, labels)
        truth, codes = to_numpy(true[given >= 0]), to_numpy(given[given >= 0])
        counts = np.zeros_like(anchors)
        np.add.at(counts, (codes // 2, truth, codes % 2), 1)
        self._keep(_drawn_to(counts, _drawn_to(counts.sum(0), anchors.mean(0))), shares, scores)
        return self.log_likelihood(given.to(scores.device), scores)

    def _from_anchors(self, scores: Tensor, labels: Tensor) -> tuple[Array, Array]:
        """Each label's matrix, and the shares of its two marks."""
        self._read(scores, labels % 2)
        scores, labels, count = scores.cpu(), labels.cpu(), self.positions_per_row
        groups = labels.argsort(stable=True).split((labels // 2).bincount(minlength=count).tolist())
        counts, shares = np.zeros((count, 2, 2)), np.full((count, 2), 0.5)
        for label, group in enumerate(groups):
            if len(group):
                rows = read_rows(scores[group], labels[group] % 2)
                predicted = np.bincount(rows.predicted, minlength=2)[:, None]
                counts[label], shares[label] = predicted * matrix_from_anchors(rows, self.anchor_share), rows.shares
        return _drawn_to(counts, _drawn_to(counts.sum(0), _NEARLY_CLEAN)), shares

    def _keep(self, matrices: Array, shares: Array, like: Tensor) -> None:
        self.columns = upload(np.vstack([np.log(matrices.transpose(0, 2, 1)).reshape(-1, 2), np.zeros(2)]), like)
        self.adopt(upload(np.mean([solve_shares(T, own, own) for T, own in zip(matrices, shares)], 0), like))


def _drawn_to(counts: Array, prior: Array) -> Array:
    counts = counts + _POOLED_WORTH * prior
    return counts / counts.sum(-1, keepdims=True)
