"""What all noisers share: reading labels, the random stream, the report, and handing labels back."""

import copy
import math
from abc import ABC, abstractmethod
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._alignment import line_up
from .._arrays import UNLABELLED, as_labels, check_count, encode, is_tensor, to_numpy
from ..transition.matrix import count_pairs, normalise_counts

type RandomState = int | np.random.Generator | np.random.RandomState | None


class Noiser(ABC):
    """Base of the noisers.

    Attributes:
        flip_mask_: Which rows the last `corrupt` call changed.
        classes_: The class of each row and column of `transition_`.
    """

    flip_mask_: NDArray[np.bool_]
    classes_: NDArray[Any]

    def __init__(self, random_state: RandomState, classes: Any) -> None:
        self.random_state, self.classes = checked_seed(random_state), classes

    def corrupt(self, labels: Any, features: Any = None, *, probs: Any = None) -> Any:
        """Return noisy labels in the type of ``labels``, which is left alone.

        Args:
            labels: True labels, numbers or strings, in a list, tuple, array, pandas column or tensor. Rows of -100
                have no label: they stay as they are, and a rate is a share of the others.
            features: One row for each label, for the noisers that look at the data.
            probs: Class probabilities, which `FeatureDependentNoiser` can use in place of features.
        """
        codes, names, probs = self._read(labels, probs)
        if len(names) < 2:
            raise ValueError("The labels hold one class, so there is none to flip to. Pass classes= with all of them.")
        _check_room(labels, names)
        features, labelled = line_up(features, labels, "features"), codes != UNLABELLED
        if not (whole := labelled.all()):
            codes, features, probs = codes[labelled], _select(features, labelled), _select(probs, labelled)
        true = codes.astype(np.min_scalar_type(len(names)))  # a copy, and mostly an eighth of the memory to pass over
        noisy = self._flip(true, len(names), generator(self.random_state), features, probs)
        values = noisy.astype(names.dtype) if np.array_equal(names, np.arange(len(names))) else names[noisy]
        flipped = noisy != true
        if not whole:
            held = np.array(labels, object) if isinstance(labels, list | tuple) else to_numpy(labels)
            merged = held.reshape(-1).astype(np.result_type(held, values))
            merged[labelled], flipped = values, np.zeros_like(labelled)
            values, flipped[labelled] = merged, noisy != true
        result = _like(labels, values)
        self.flip_mask_, self.classes_, self._pairs, self._labelled = flipped, names, (true, noisy), labelled
        return result

    @property
    def transition_(self) -> NDArray[np.float64]:
        """The matrix that the last `corrupt` call realised: the share of class i that was given label j."""
        return normalise_counts(count_pairs(*self._pairs, len(self.classes_)))

    def _read(self, labels: Any, probs: Any) -> tuple[NDArray[Any], NDArray[Any], Any]:
        """Each label's class number, the classes, and ``probs`` as `_flip` is to see them."""
        return *encode(as_labels(labels), self.classes), line_up(probs, labels, "probs")

    @abstractmethod
    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        """Noisy class numbers for true ones, which come in the smallest type that holds ``classes``."""


def checked_seed(random_state: RandomState) -> RandomState:
    if random_state is not None and not isinstance(random_state, np.random.Generator | np.random.RandomState):
        check_count(random_state, "random_state")
    return random_state


def generator(random_state: RandomState) -> np.random.Generator:
    state = copy.deepcopy(random_state)  # a caller's generator is not advanced
    return np.random.default_rng(state.randint(2**31) if isinstance(state, np.random.RandomState) else state)


def flip_budget(rate: float, rows: int) -> int:
    """``floor(rate * rows)`` for the fraction that the user meant: in floats, 0.29 * 100 is just under 29."""
    return math.floor(Fraction(rate).limit_denominator(10**9) * rows)


def _select(values: Any, rows: NDArray[np.bool_]) -> Any:
    if values is None:
        return None
    array = to_numpy(values)
    if array.shape[:1] != rows.shape:
        raise ValueError(f"The data has shape {array.shape}. Pass {len(rows)} rows, the unlabelled ones among them.")
    return array[rows]


def _check_room(labels: Any, classes: NDArray[Any]) -> None:
    """Labels go back in their own type, where a class that does not fit would wrap round."""
    if isinstance(labels, list | tuple) or hasattr(getattr(labels, "dtype", None), "categories"):
        return
    dtype = to_numpy(labels[:1]).dtype
    if dtype.kind in "biuf" and (classes.dtype.kind == "U" or (classes.astype(dtype) != classes).any()):
        raise ValueError(
            f"Labels of type {dtype} cannot hold all the classes, which run up to {np.sort(classes)[-1]}. "
            "Convert them to int64 first."
        )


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
