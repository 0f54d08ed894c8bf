"""What all noisers share: reading labels, the random stream, the report, and handing labels back."""

import copy
import math
from abc import ABC, abstractmethod
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import as_labels, check_count, encode, is_tensor
from ..transition.matrix import count_pairs, normalise_counts

RandomState = int | np.random.Generator | np.random.RandomState | None


class Noiser(ABC):
    """Base of the noisers.

    Attributes:
        flip_mask_: Which rows the last `corrupt` call changed.
        classes_: The class of each row and column of `transition_`.
    """

    flip_mask_: NDArray[np.bool_]
    classes_: NDArray[Any]

    def __init__(self, random_state: RandomState, classes: Any) -> None:
        if random_state is not None and not isinstance(random_state, np.random.Generator | np.random.RandomState):
            check_count(random_state, "random_state")
        self.random_state, self.classes = random_state, classes

    def corrupt(self, labels: Any, features: Any = None, *, probs: Any = None) -> Any:
        """Return noisy labels in the type of ``labels``, which is left alone.

        Args:
            labels: True labels, numbers or strings, in a list, tuple, array, pandas column or tensor.
            features: One row for each label, for the noisers that look at the data.
            probs: Class probabilities, which `FeatureDependentNoiser` can use in place of features.
        """
        array = as_labels(labels)
        true, names = encode(array, self.classes, self._class_count(probs))
        if len(names) < 2:
            raise ValueError("The labels hold one class, so there is none to flip to. Pass classes= with all of them.")
        true = true.astype(np.min_scalar_type(len(names)))  # a copy, and mostly an eighth of the memory to pass over
        noisy = self._flip(true, len(names), self._generator(), features, probs)
        numbered = np.array_equal(names, np.arange(len(names)))
        result = _like(labels, noisy.astype(names.dtype) if numbered else names[noisy])
        self.flip_mask_, self.classes_, self._pairs = noisy != true, names, (true, noisy)
        return result

    @property
    def transition_(self) -> NDArray[np.float64]:
        """The matrix that the last `corrupt` call realised: the share of class i that was given label j."""
        return normalise_counts(count_pairs(*self._pairs, len(self.classes_)))

    def _generator(self) -> np.random.Generator:
        state = copy.deepcopy(self.random_state)  # a caller's generator is not advanced
        return np.random.default_rng(state.randint(2**31) if isinstance(state, np.random.RandomState) else state)

    def _class_count(self, probs: Any) -> int | None:
        """The number of classes, if anything but the labels fixes it."""
        return None

    @abstractmethod
    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        """Noisy class numbers for true ones, which come in the smallest type that holds ``classes``."""


def flip_budget(rate: float, rows: int) -> int:
    """``floor(rate * rows)`` for the fraction that the user meant: in floats, 0.29 * 100 is just under 29."""
    return math.floor(Fraction(rate).limit_denominator(10**9) * rows)


def _like(original: Any, values: NDArray[Any]) -> Any:
    if isinstance(original, list | tuple):
        return type(original)(values.tolist())
    if is_tensor(original):
        return original.new_tensor(values).reshape(original.shape)
    if hasattr(original, "columns"):
        return _like(original.iloc[:, 0], values).to_frame(original.columns[0])
    if isinstance(original, np.ndarray):
        text = original.dtype.kind in "US"  # a class from classes= may be longer than any label
        return values.astype(values.dtype if text else original.dtype, copy=False).reshape(original.shape)
    if type(original).__module__.startswith("pandas"):
        dtype = original.dtype
        if hasattr(dtype, "categories"):
            new = np.setdiff1d(values, np.asarray(dtype.categories.tolist()))
            dtype = type(dtype)([*dtype.categories, *new.tolist()], dtype.ordered) if len(new) else dtype
        extras = {key: getattr(original, key) for key in ("index", "name") if hasattr(original, key)}
        build = type(original) if extras or hasattr(dtype, "categories") else original._from_sequence
        return build(values, dtype=dtype, **extras)
    return values
