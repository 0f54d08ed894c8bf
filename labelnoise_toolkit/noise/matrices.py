"""Builders of transition matrices for `ClassDependentNoiser`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import as_labels, as_square, check_count, check_fraction, encode


def _spread(targets: NDArray[Any], rate: float) -> NDArray[np.float64]:
    """Each class sends ``rate`` of its rows to other classes, in proportion to ``targets``."""
    wrong = targets * (1 - np.eye(len(targets)))
    totals = wrong.sum(1, keepdims=True)
    flips = check_fraction(rate, "rate") * wrong / np.where(totals > 0, totals, 1)
    return flips + np.diag((1 - flips.sum(1)).clip(0))


def uniform_matrix(classes: int, rate: float) -> NDArray[np.float64]:
    """Every class loses ``rate`` of its rows, evenly to all the others.

    >>> uniform_matrix(3, 0.4)[0]
    array([0.6, 0.2, 0.2])
    """
    return _spread(np.ones((check_count(classes, "classes", 2),) * 2), rate)


def pair_flip_matrix(classes: int, rate: float) -> NDArray[np.float64]:
    """Class i loses ``rate`` of its rows to class i + 1, and the last class to the first."""
    return _spread(np.roll(np.eye(check_count(classes, "classes", 2)), 1, axis=1), rate)


def class_map_matrix(classes: Any, rate: float, mapping: Mapping[Any, Any]) -> NDArray[np.float64]:
    """Each key of ``mapping`` loses ``rate`` of its rows to its value. The other classes stay clean.

    Args:
        classes: The number of classes, or their names in the order of the matrix.
        rate: The share of each mapped class that flips, so the overall rate is lower.
        mapping: From true class to wrong label.

    >>> class_map_matrix(["cat", "dog"], 0.25, {"cat": "dog"})
    array([[0.75, 0.25],
           [0.  , 1.  ]])
    """
    names = np.arange(check_count(classes, "classes", 2)) if np.ndim(classes) == 0 else as_labels(classes, "classes")
    sources, targets = (encode(as_labels(list(side), "mapping"), names)[0] for side in (mapping, mapping.values()))
    if min(sources.min(), targets.min()) < 0:
        raise ValueError("mapping holds -100, which marks an unlabelled row. Map classes to classes.")
    flips = np.zeros((len(names), len(names)))
    flips[sources, targets] = 1
    return _spread(flips, rate)


def confusion_based_matrix(confusion: Any, rate: float) -> NDArray[np.float64]:
    """Every class loses ``rate`` of its rows, in proportion to a model's mistakes on it.

    ``confusion`` has true classes in rows, as scikit-learn's does. A class with no mistakes flips uniformly.
    """
    counts = as_square(confusion, "confusion")
    if not np.isfinite(counts).all() or counts.min() < 0:
        raise ValueError("confusion has a negative or non-finite entry. Pass counts or shares.")
    mistakes = counts * (1 - np.eye(len(counts)))
    return _spread(mistakes + (mistakes.sum(1, keepdims=True) == 0), rate)
