"""Check, count and compare transition matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._alignment import has_index, named_classes
from .._arrays import as_labels, as_square, encode


def check_transition(T: Any) -> NDArray[np.float64]:
    """Return a float64 copy of ``T`` whose rows sum to 1 exactly, or say why it is no transition matrix.

    Rows may be off by 0.02, as a matrix copied from print is. A transposed matrix is recognised by its column sums,
    so one whose rows and columns both sum to 1 cannot be.
    """
    matrix = as_square(T, "T")
    if not np.isfinite(matrix).all():
        raise ValueError("T is not finite: it has a NaN or infinity. Give a class with no data a row of the identity.")
    if matrix.min() < 0:
        raise ValueError(f"T has a negative entry, {matrix.min():g}. Clip it at 0 and divide each row by its sum.")
    sums = matrix.sum(1)
    row_error, column_error = np.abs(sums - 1).max(), np.abs(matrix.sum(0) - 1).max()
    if row_error > 2e-3 and column_error < min(0.02, row_error / 10):
        raise ValueError(
            "T looks transposed: its columns sum to 1 and its rows do not. T[i, j] must be "
            "P(given label j | true class i), the transpose of cleanlab's noise matrix. Pass T.T."
        )
    if row_error > 0.02:
        row = np.abs(sums - 1).argmax()
        raise ValueError(f"Row {row} of T sums to {sums[row]:g}, not 1. Divide each row by its sum.")
    return matrix / sums[:, None]


def matrix_classes(T: Any, labels: NDArray[Any]) -> NDArray[Any] | None:
    """The class of each row of ``check_transition(T)``, if ``T`` is a frame that names the classes of ``labels``."""
    if not has_index(T):
        return None
    if (rows := named_classes(T.index, labels, "T")) is None:
        return named_classes(T.columns, labels, "T")
    return np.sort(rows) if T.index.dtype.kind in "iu" else rows


def in_class_order(T: Any, classes: NDArray[Any]) -> NDArray[np.float64]:
    """``check_transition(T)``, with a frame's rows and columns put in the order of ``classes``."""
    matrix = check_transition(T)
    if len(matrix) != len(classes):
        raise ValueError(f"T has {len(matrix)} rows for {len(classes)} classes. Give it a row and a column for each.")
    if (names := matrix_classes(T, classes)) is None:
        return matrix
    order = encode(classes, names)[0]
    return matrix[np.ix_(order, order)]


def count_pairs(rows: NDArray[Any], columns: NDArray[Any], classes: int) -> NDArray[np.float64]:
    pairs = rows.astype(np.int64, copy=False) * classes + columns
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes).astype(np.float64)


def normalise_counts(counts: NDArray[Any]) -> NDArray[np.float64]:
    """Rows that sum to 1; a class with no counts keeps its label."""
    counts = counts + np.diag(counts.sum(1) == 0)
    return counts / counts.sum(1, keepdims=True)


def transition_error(estimate: Any, T: Any) -> float:
    """``sum|estimate - T| / sum|T|``: the mean L1 distance of a row, from 0 to 2.

    This is the "sum average" behind Diaz and Steele's table. The formula they print, ``sum|estimate| / sum|T|``,
    is 1 for any two transition matrices.

    >>> round(transition_error([[0.9, 0.1], [0.2, 0.8]], [[1, 0], [0, 1]]), 3)
    0.3
    """
    found, truth = as_square(estimate, "estimate"), check_transition(T)
    if has_index(estimate) and found.shape == truth.shape and estimate.index.dtype.kind not in "iu":
        truth = in_class_order(T, as_labels(estimate.index, "The index of estimate"))
    if found.shape != truth.shape or not np.isfinite(found).all():
        raise ValueError(f"estimate must be finite and of T's shape {truth.shape}; it has shape {found.shape}.")
    return float(np.abs(found - truth).sum() / len(truth))
