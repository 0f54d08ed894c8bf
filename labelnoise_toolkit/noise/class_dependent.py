"""Noise that depends on the true class alone."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._alignment import category_order
from .._arrays import as_labels, check_fraction, encode
from ..transition.matrix import check_transition, in_class_order, matrix_classes
from .base import Noiser, RandomState, flip_budget

_BITS = 40  # probabilities are exact to this many
_BLOCK = 2**16  # rows that stay in the cache


class UniformNoiser(Noiser):
    """Move exactly ``floor(rate * N)`` random rows, each to one of the other classes at random.

    Args:
        rate: The share of labels that end up wrong.
        random_state: A seed or a numpy generator.
        classes: Every class, if some do not occur in the labels.

    >>> noiser = UniformNoiser(0.5, random_state=0)
    >>> noisy = noiser.corrupt(["cat", "dog", "cat", "dog"])
    >>> int(noiser.flip_mask_.sum())
    2
    """

    def __init__(self, rate: float, random_state: RandomState = None, *, classes: Any = None) -> None:
        super().__init__(random_state, classes)
        self.rate = check_fraction(rate, "rate")

    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        budget = flip_budget(self.rate, len(true))
        # Coin flips and a small random repair give a uniform subset of exact size, without a shuffle's cache misses.
        chosen = _random_shorts(rng, len(true)) < min(round(self.rate * 2**16), 2**16 - 1)
        excess = np.count_nonzero(chosen) - budget
        candidates = np.flatnonzero(chosen if excess > 0 else ~chosen)
        chosen[rng.choice(candidates, abs(excess), replace=False)] = excess < 0
        others = rng.integers(classes - 1, size=len(true), dtype=np.promote_types(true.dtype, np.uint16))
        others = others.astype(true.dtype)
        others += others >= true
        return true ^ (others ^ true) * chosen  # numpy's where() branches, and a random mask defeats the predictor


class ClassDependentNoiser(Noiser):
    """Draw each row's label independently from its true class's row of ``T``.

    Args:
        T: ``T[i, j]`` is P(given label j | true class i).
        random_state: A seed or a numpy generator.
        classes: The label of each row of ``T``. By default a frame's own names; failing those, numbers are row numbers
            and strings are sorted.

    >>> ClassDependentNoiser([[0, 1], [0, 1]]).corrupt(["cat", "dog"])
    ['dog', 'dog']
    """

    def __init__(self, T: Any, random_state: RandomState = None, *, classes: Any = None) -> None:
        super().__init__(random_state, classes)
        self.T = check_transition(T) if classes is None else in_class_order(T, as_labels(classes, "classes"))
        self._frame = T.copy() if hasattr(T, "iloc") else None

    def _read(self, labels: Any, probs: Any) -> tuple[NDArray[Any], NDArray[Any], Any]:
        array = as_labels(labels)
        classes = matrix_classes(self._frame, array) if self.classes is None else self.classes
        codes, names = encode(array, classes, len(self.T))
        if classes is None and (categories := category_order(labels)) is not None and set(categories) == set(names):
            order = encode(categories, names)[0]
            if not np.allclose(self.T[np.ix_(order, order)], self.T):
                warnings.warn(
                    f"The rows of T are taken in sorted order, {names[:10].tolist()}, which is not that of the labels' "
                    "categories. Pass classes= with the label of each row.",
                    stacklevel=3,
                )
        return codes, names, None

    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        # Each class's cumulative probabilities, as whole numbers, lie end to end. A row's label is where a random point
        # falls among them. Its leading bits nearly always decide that, so a table of those spares most rows the search.
        ends = self.T.cumsum(1)
        edges = ((ends / ends[:, -1:] * 2**_BITS).astype(np.int64) + (np.arange(classes)[:, None] << _BITS)).ravel()
        leading = min((len(true) // classes // 64).bit_length(), 12)
        rest = _BITS - leading
        starts = np.arange(classes << leading) << rest
        first, last = (edges.searchsorted(points, "right") for points in (starts, starts + (2**rest - 1)))
        table, noisy = np.where(first == last, first % classes, classes).astype(true.dtype), np.empty_like(true)
        for block in (slice(start, start + _BLOCK) for start in range(0, len(true), _BLOCK)):
            cells = true[block].astype(np.int64) << leading
            cells += _random_shorts(rng, len(cells)) & (2**leading - 1)
            labels = table.take(cells, out=noisy[block], mode="clip")
            undecided = np.flatnonzero(labels == classes)
            points = starts[cells[undecided]] + rng.integers(2**rest, size=len(undecided))
            labels[undecided] = edges.searchsorted(points, "right") % classes
        return noisy


def _random_shorts(rng: np.random.Generator, count: int) -> NDArray[np.uint16]:
    """Four from each draw."""
    return rng.integers(2**64, size=count // 4 + 1, dtype=np.uint64).view(np.uint16)[:count]
