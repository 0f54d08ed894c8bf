"""Choose anchor points: rows that almost surely belong to a class, so that their labels sample its row of T."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ANCHORS = 20
_SHARES = np.array([0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8])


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


def rank_rows(scores: NDArray[Any]) -> list[NDArray[np.intp]]:
    """For each class, the rows that score highest for it, surest first."""
    predicted = scores.argmax(1)
    order = np.argsort(predicted.astype(np.min_scalar_type(scores.shape[1])), kind="stable")
    groups = np.split(order, np.bincount(predicted, minlength=scores.shape[1]).cumsum()[:-1])
    for label, rows in enumerate(groups):
        if len(rows) < _LEAST_ANCHORS < len(scores) / len(groups):  # a rare class seldom wins, but still ranks rows
            groups[label] = np.argpartition(-scores[:, label], _LEAST_ANCHORS)[:_LEAST_ANCHORS]
    # Rows sorted by label must not win ties, so each group is shuffled first.
    groups = [np.random.default_rng(0).permutation(rows) for rows in groups]
    return [rows[np.argsort(-scores[rows, label])] for label, rows in enumerate(groups)]


def choose_anchors(scores: NDArray[Any], labels: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Each class's surest rows, cut where impurity starts to cost more than further rows save in sampling error.

    Impurity shows as agreement with the given labels that is lower than among surer rows, by more than chance.
    """
    ranked, classes = rank_rows(scores), scores.shape[1]
    sizes, agreeing = np.ones((2, classes, len(_SHARES)))
    deviations = np.zeros((classes, classes))
    for label, rows in enumerate(ranked):
        if len(rows):
            sizes[label] = np.maximum(_SHARES * len(rows), min(_LEAST_ANCHORS, len(rows))).astype(int)
            agreeing[label] = np.cumsum(labels[rows] == label)[sizes[label].astype(int) - 1]
            shares = np.bincount(labels[rows[: len(rows) // 2 + 1]], minlength=classes) / (len(rows) // 2 + 1)
            deviations[label] = np.sqrt(shares * (1 - shares))

    anchors = []
    for rows, counts, hits, deviation in zip(ranked, sizes, agreeing, deviations):
        rate = hits / counts
        chance = np.sqrt(rate * (1 - rate) * np.abs(1 / counts[:, None] - 1 / counts))
        impurity = np.maximum.accumulate(np.triu(rate[:, None] - rate - 2 * chance).max(0).clip(0))
        expected_error = 2 * impurity + np.sqrt(2 / np.pi) * deviation.sum() / np.sqrt(counts)
        anchors.append(rows[: int(counts[expected_error.argmin()])])
    return anchors
