"""Check, count and compare transition matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import as_floats


def check_transition(T: Any) -> NDArray[np.float64]:
    """Return a float64 copy of ``T`` whose rows sum to 1 exactly, or say why it is no transition matrix.

    Rows may be off by 0.02, as a matrix copied from print is. A transposed matrix is recognised by its column sums,
    so one whose rows and columns both sum to 1 cannot be.
    """
    matrix = as_floats(T, "T").astype(np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
        raise ValueError(f"T has shape {matrix.shape}. Pass a square matrix with a row and a column for each class.")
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
    found, truth = as_floats(estimate, "estimate"), check_transition(T)
    if found.shape != truth.shape or not np.isfinite(found).all():
        raise ValueError(f"estimate must be finite and of T's shape {truth.shape}; it has shape {found.shape}.")
    return float(np.abs(found - truth).sum() / len(truth))
