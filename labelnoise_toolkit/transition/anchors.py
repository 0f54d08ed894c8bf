"""Choose anchor points: rows that almost surely belong to a class, so that their labels sample its row of T."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ANCHORS = 20


def percentile_anchors(probs: NDArray[Any], percentile: float) -> NDArray[np.intp]:
    """For each class, the row with the highest probability strictly under that percentile of its column.

    The 100th percentile means the maximum, and so does a column whose values under the percentile are all tied to it.
    """
    rows = []
    for column in probs.T:
        column = np.ascontiguousarray(column)
        under = column < np.percentile(column, percentile, method="higher")
        rows.append(np.where(under, column, -1).argmax() if percentile < 100 and under.any() else column.argmax())
    return np.array(rows)


def _by_class(predicted: NDArray[Any], classes: int) -> list[NDArray[np.intp]]:
    order = np.argsort(predicted.astype(np.min_scalar_type(classes)), kind="stable")
    return np.split(order, np.bincount(predicted, minlength=classes).cumsum()[:-1])


def surest_share(
    predicted: NDArray[Any], confidence: NDArray[Any], classes: int, share: float
) -> list[NDArray[np.intp]]:
    """The most confident ``share`` of the rows predicted as each class. Ties are all in, so row order is moot."""

    def surest(rows: NDArray[np.intp]) -> NDArray[np.intp]:
        levels = confidence[rows]
        return rows[levels >= np.sort(levels)[-math.ceil(share * len(rows))]] if len(rows) else rows

    return [surest(rows) for rows in _by_class(predicted, classes)]


def count_anchors(anchors: list[NDArray[np.intp]], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Entry ``[i, j]`` is the number of anchors of class i that were given label j."""
    return np.stack([np.bincount(labels[rows], minlength=len(anchors)) for rows in anchors]).astype(np.float64)


def rank_rows(scores: NDArray[Any]) -> list[NDArray[np.intp]]:
    """For each class, the rows that score highest for it, surest first."""
    groups = _by_class(scores.argmax(1), scores.shape[1])
    for label, rows in enumerate(groups):
        if len(rows) < _LEAST_ANCHORS < len(scores) / len(groups):  # a rare class seldom wins, but still ranks rows
            groups[label] = np.argpartition(-scores[:, label], _LEAST_ANCHORS)[:_LEAST_ANCHORS]
    # Rows sorted by label must not win ties, so each group is shuffled first.
    groups = [np.random.default_rng(0).permutation(rows) for rows in groups]
    return [rows[np.argsort(-scores[rows, label])] for label, rows in enumerate(groups)]


def choose_anchors(scores: NDArray[Any], labels: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Each class's surest rows, cut where impurity starts to cost more than further rows save in sampling error."""
    return [rows[: _cut(labels[rows], label)] for label, rows in enumerate(rank_rows(scores))]


def _cut(labels: NDArray[Any], label: int) -> int:
    """Impurity shows as falling agreement down the ranking. One curve fitted to all of it is steadier than its top."""
    if len(labels) <= _LEAST_ANCHORS:
        return len(labels)
    labels = labels[: max(int(0.8 * len(labels)), _LEAST_ANCHORS)]
    rows, agrees = len(labels), labels == label
    depth = np.linspace(0, 1, rows) ** 2
    fall = -np.mean((depth - depth.mean()) * agrees) / depth.var()
    fall = max(fall - agrees.std() / depth.std() / np.sqrt(rows), 0)  # less one standard error
    shares = np.bincount(labels[: rows // 2]) / (rows // 2)
    sizes = np.linspace(_LEAST_ANCHORS, rows, 50)
    sampling_error = np.sqrt(2 / np.pi * shares * (1 - shares)).sum() / np.sqrt(sizes)
    return int(sizes[np.argmin(2 * fall * (sizes / rows) ** 2 / 3 + sampling_error)])
