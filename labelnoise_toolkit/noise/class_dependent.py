"""Noise that depends on the true class alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import check_fraction
from ..transition.matrix import check_transition
from .base import Noiser, RandomState, flip_budget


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
        chosen = rng.random(len(true), dtype=np.float32) < self.rate
        excess = np.count_nonzero(chosen) - budget
        chosen[rng.choice(np.flatnonzero(chosen == (excess > 0)), abs(excess), replace=False)] = excess < 0
        rows = np.flatnonzero(chosen)
        others = rng.integers(classes - 1, size=budget, dtype=np.int32)
        noisy = true.copy()
        noisy[rows] = others + (others >= true[rows])
        return noisy


class ClassDependentNoiser(Noiser):
    """Draw each row's label independently from its true class's row of ``T``.

    Args:
        T: ``T[i, j]`` is P(given label j | true class i).
        random_state: A seed or a numpy generator.
        classes: The label of each row of ``T``. By default numbers are row numbers and strings are sorted.

    >>> ClassDependentNoiser([[0, 1], [0, 1]]).corrupt(["cat", "dog"])
    ['dog', 'dog']
    """

    def __init__(self, T: Any, random_state: RandomState = None, *, classes: Any = None) -> None:
        super().__init__(random_state, classes)
        self.T = check_transition(T)

    def _class_count(self, probs: Any) -> int:
        return len(self.T)

    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        # One multinomial draw a class, shuffled, has the law of independent draws and needs no search per row.
        small = np.min_scalar_type(classes)
        names = np.arange(classes, dtype=small)
        counts = rng.multinomial(np.bincount(true, minlength=classes), self.T)
        drawn = np.concatenate([rng.permutation(np.repeat(np.arange(classes), row)).astype(small) for row in counts])
        noisy = np.empty_like(drawn)
        noisy[np.argsort(names[true], kind="stable")] = drawn
        return noisy.astype(np.int64)
