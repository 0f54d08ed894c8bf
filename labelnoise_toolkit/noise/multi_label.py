"""Noise for data in which a row may have any number of labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import UNLABELLED, as_floats, is_tensor, to_numpy
from .base import RandomState, checked_seed, generator


class MultiLabelNoiser:
    """Drop true labels and add false ones, each independently.

    Args:
        missing: The chance that a 1 becomes 0: one rate, or one for each label.
        spurious: The chance that a 0 becomes 1, likewise.
        random_state: A seed or a numpy generator.

    Attributes:
        flip_mask_: Which entries the last `corrupt` call changed.

    >>> MultiLabelNoiser([1, 0]).corrupt([[1, 1], [0, 1]])
    [[0, 1], [0, 1]]
    """

    flip_mask_: NDArray[np.bool_]

    def __init__(self, missing: Any, spurious: Any = 0.0, random_state: RandomState = None) -> None:
        self.missing, self.spurious = _rates(missing, "missing"), _rates(spurious, "spurious")
        self.random_state = checked_seed(random_state)

    def corrupt(self, labels: Any) -> Any:
        """Return noisy labels in the type of ``labels``: a matrix of 0 and 1, rows by labels. -100 stays as it is."""
        marks = to_numpy(labels)
        if marks.ndim != 2 or not np.isin(marks, (0, 1, UNLABELLED)).all():
            raise ValueError("labels must be a dense matrix of 0 and 1, rows by labels. MultiLabelBinarizer makes one.")
        if any(rates.ndim and len(rates) != marks.shape[1] for rates in (self.missing, self.spurious)):
            raise ValueError(f"The rates are not for {marks.shape[1]} labels. Pass one rate, or one for each label.")
        draws = generator(self.random_state).random(marks.shape)
        flipped = (marks == 1) & (draws < self.missing) | (marks == 0) & (draws < self.spurious)
        noisy, self.flip_mask_ = np.where(flipped, marks == 0, marks).astype(marks.dtype), flipped
        if is_tensor(labels):
            return labels.new_tensor(noisy)
        if hasattr(labels, "columns"):
            return type(labels)(noisy, labels.index, labels.columns).astype(labels.dtypes)
        return noisy if isinstance(labels, np.ndarray) else type(labels)(noisy.tolist())


def _rates(values: Any, name: str) -> NDArray[Any]:
    rates = as_floats(values, name)
    if rates.ndim > 1 or not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError(f"{name} must be a rate from 0 to 1, or a list of one for each label.")
    return rates
