"""Noise on the rows that a model finds ambiguous (Algan's thesis, chapter 4)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from torch import nn

from .._agreement import mismatched, warn
from .._alignment import line_up, read_scored
from .._arrays import UNLABELLED, as_features, as_labels, check_count, check_fraction, check_positive, encode
from .base import Noiser, RandomState, flip_budget
lazy from .distillation import distil


def feature_spread(features: Any, labels: Any) -> float:
    """The thesis's Eq. 4.4: the variance within a class, averaged over the classes that occur.

    A class's variance is that of each column over its rows, averaged over the columns.

    >>> feature_spread([[0.0], [2.0], [5.0], [5.0]], ["a", "a", "b", "b"])
    0.5
    """
    codes, _ = encode(as_labels(labels))
    points, labelled = as_features(line_up(features, labels, "features"), len(codes)), codes != UNLABELLED
    if not labelled.all():
        points, codes = points[labelled], codes[labelled]
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return float(np.mean([points[rows].var(0, dtype=np.float64).mean() for rows in groups]))


class FeatureDependentNoiser(Noiser):
    """Flip the ``floor(rate * N)`` most ambiguous rows to their best wrong class.

    With ``features``, a teacher is trained on the labels and a student of the same size is distilled from it; the
    student's scores are used. With ``probs``, nothing is trained. A row's ambiguity is the log-probability of its
    best wrong class less that of its true class. Exact ties are broken at random, never by position.

    Args:
        rate: The share of labels that end up wrong. With one seed, the flips at a lower rate are a subset.
        random_state: A seed or a numpy generator.
        model: A torch module, which is copied and not changed, or a function that builds one. The default is an MLP
            on standardised, flattened features.
        temperature: Softens the teacher and the student in the distillation term.
        alpha: The weight of the true labels in the student's loss; the teacher gets the rest.
        epochs: Epochs for the teacher. The student gets twice as many. Small data gets more, to reach 200 steps.
        batch_size: Rows in a training step.
        lr: Adam's learning rate.
        classes: The label of each column of ``probs`` or of the model's output.
        progress: Show a progress bar while training.

    Attributes:
        spread_: `feature_spread` of the student's logits, or of the centred log of ``probs``.
        teacher_spread_: The same for the teacher; None with ``probs``.

    >>> probs = [[0.9, 0.1, 0.0], [0.1, 0.5, 0.4], [0.0, 0.2, 0.8]]
    >>> FeatureDependentNoiser(0.34).corrupt([0, 1, 2], probs=probs)
    [0, 2, 2]
    """

    spread_: float
    teacher_spread_: float | None

    def __init__(
        self,
        rate: float,
        random_state: RandomState = None,
        *,
        model: nn.Module | Callable[[], nn.Module] | None = None,
        temperature: float = 16.0,
        alpha: float = 0.1,
        epochs: int = 5,
        batch_size: int = 128,
        lr: float = 1e-3,
        classes: Any = None,
        progress: bool = True,
    ) -> None:
        super().__init__(random_state, classes)
        if model is not None and not callable(model):
            raise TypeError("model must be a torch module or a function that builds one. For others, pass probs=.")
        self.rate, self.alpha = check_fraction(rate, "rate"), check_fraction(alpha, "alpha")
        self.temperature, self.lr = check_positive(temperature, "temperature"), check_positive(lr, "lr")
        self.epochs, self.batch_size = check_count(epochs, "epochs", 1), check_count(batch_size, "batch_size", 1)
        self.model, self.progress = model, progress

    @property
    def ambiguity_(self) -> NDArray[np.float64]:
        """Each row's ambiguity. It is above 0 where the scores favour a wrong class, and NaN for an unlabelled row."""
        scores = np.full(len(self._labelled), np.nan)
        scores[self._labelled] = self._ambiguity
        return scores

    def _read(self, labels: Any, probs: Any) -> tuple[NDArray[Any], NDArray[Any], Any]:
        if probs is None:
            return super()._read(labels, probs)
        scored = read_scored(probs, labels, self.classes)
        warn(mismatched(scored))
        return scored.given, scored.classes, scored.probs

    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        if (features is None) == (probs is None):
            raise ValueError("Pass exactly one of features= (a model is trained) and probs= (your model's output).")
        if probs is None:
            teacher, scores = distil(self, features, true, classes, int(rng.integers(2**31)))
            self.teacher_spread_ = feature_spread(teacher, true)
        else:
            limits = np.finfo(probs.dtype)
            with np.errstate(divide="ignore"):  # the floor comes after the log, as denormals may be flushed to zero
                scores = np.log(probs, dtype=np.float64).clip(min=(limits.minexp - limits.nmant) * np.log(2))
            self.teacher_spread_ = None
        self.spread_ = feature_spread(scores if probs is None else scores - scores.mean(1, keepdims=True), true)
        rows = np.arange(len(true))
        own = scores[rows, true]
        scores[rows, true] = -np.inf
        best, target = scores.max(1), scores.argmax(1)
        tied = scores == best[:, None]
        several = np.flatnonzero(tied.sum(1) > 1)
        target[several] = np.where(tied[several], rng.random((len(several), classes)), -1).argmax(1)
        self._ambiguity = best - own
        shuffled = rng.permutation(len(true))
        flipped = shuffled[np.argsort(-self._ambiguity[shuffled])[: flip_budget(self.rate, len(true))]]
        noisy = true.copy()
        noisy[flipped] = target[flipped]
        return noisy
