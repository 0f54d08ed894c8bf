"""Estimate the transition matrix from a noisy model's probabilities."""

import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._arrays import as_features, as_labels, as_probs, check_positive, encode
from .anchors import choose_anchors, count_anchors, percentile_anchors, rank_rows
from .matrix import count_pairs, normalise_counts
from .refine import refine_scores
from .shrinkage import add_trusted, smooth_counts

Rule = Literal["anchors", "percentile", "diaz_steele"]


class TransitionWarning(UserWarning):
    """The data gives reason to doubt an estimated transition matrix."""


class TransitionEstimator:
    """Estimate ``T[i, j]`` = P(given label j | true class i) from anchor points.

    Args:
        rule: ``"anchors"`` counts the given labels of many anchors a class. ``"percentile"`` copies the probabilities
            of one anchor a class (Patrini et al. 2017). ``"diaz_steele"`` averages the probabilities of all the rows
            predicted as the class, as Diaz and Steele's code does.
        percentile: Where the ``"percentile"`` rule looks, from 1 to 100.

    Attributes:
        transition_: The estimate.
        anchors_: For each class, the row numbers that were used.
        classes_: The label of each row and column.
        warnings_: The reasons to doubt the estimate, which are also raised as `TransitionWarning`.

    >>> probs = [[0.8, 0.2], [0.7, 0.3], [0.4, 0.6], [0.2, 0.8]]
    >>> TransitionEstimator("diaz_steele").fit(probs, [0, 1, 0, 1]).transition_
    array([[0.75, 0.25],
           [0.3 , 0.7 ]])
    """

    transition_: NDArray[np.float64]
    anchors_: list[NDArray[np.intp]]
    classes_: NDArray[Any]
    warnings_: list[str]

    def __init__(self, rule: Rule = "anchors", *, percentile: float = 97) -> None:
        if rule not in ("anchors", "percentile", "diaz_steele"):
            raise ValueError(f"rule must be 'anchors', 'percentile' or 'diaz_steele', not {rule!r}.")
        if not 1 <= check_positive(percentile, "percentile") <= 100:
            raise ValueError(f"percentile runs from 1 to 100, not {percentile}. For 97% pass 97.")
        self.rule, self.percentile = rule, percentile

    def fit(
        self, probs: Any, labels: Any, features: Any = None, *, trusted: Any = None, classes: Any = None
    ) -> "TransitionEstimator":
        """Estimate the matrix.

        Args:
            probs: Probabilities from a model of the given labels: cross-validated, held out, or at least from early
                in training.
            labels: The given labels, numbers or strings.
            features: A vector for each row. The default rule uses them to find purer anchors, up to 100 classes.
            trusted: A pair ``(true, given)`` of label arrays for rows that were verified at random.
            classes: The label of each column. By default numbers are column numbers and strings are sorted.
        """
        array = as_labels(labels)
        probs = as_probs(probs, len(array))
        given, names = encode(array, classes, probs.shape[1])
        points = None if features is None else as_features(features, len(given))
        verified = None if trusted is None else _count_trusted(trusted, names)
        if self.rule == "anchors":
            matrix, anchors = _from_anchors(probs, given, points)
        else:
            single = self.rule == "percentile"
            anchors = list(percentile_anchors(probs, self.percentile)[:, None]) if single else _predicted_as(probs)
            matrix = normalise_counts(np.stack([probs[rows].sum(0, dtype=np.float64) for rows in anchors]))
        sizes = np.array([len(rows) for rows in anchors], dtype=np.float64)
        if verified is not None:
            matrix, sizes = add_trusted(matrix, sizes, verified), sizes + verified.sum(1)
        self.transition_, self.anchors_, self.classes_ = matrix, anchors, names
        self.warnings_ = _doubts(probs, given, matrix, sizes, names, sampled=self.rule == "anchors")
        for message in self.warnings_:
            warnings.warn(message, TransitionWarning, stacklevel=2)
        return self


def _predicted_as(probs: NDArray[Any]) -> list[NDArray[np.intp]]:
    predicted = probs.argmax(1)
    return [rows[predicted[rows] == label] for label, rows in enumerate(rank_rows(probs))]


def _count_trusted(trusted: Any, names: NDArray[Any]) -> NDArray[np.float64]:
    if not isinstance(trusted, tuple | list) or len(trusted) != 2:
        raise TypeError("trusted must be a pair (true, given): the verified labels, and those the rows first had.")
    true, given = (encode(as_labels(labels, "trusted"), names)[0] for labels in trusted)
    if len(true) != len(given):
        raise ValueError(f"trusted has {len(true)} true labels and {len(given)} given ones. Pass both for each row.")
    return count_pairs(true, given, len(names))


def _from_anchors(
    probs: NDArray[Any], given: NDArray[Any], features: NDArray[Any] | None
) -> tuple[NDArray[np.float64], list[NDArray[np.intp]]]:
    classes = probs.shape[1]
    present = np.bincount(given, minlength=classes) > 0

    def count(anchors: list[NDArray[np.intp]]) -> tuple[NDArray[np.float64], list[NDArray[np.intp]]]:
        counts = count_anchors(anchors, given)
        # Rows that mostly bear another label belong to that class: the model has not found this one.
        found = present & (counts.diagonal() >= 0.7 * counts.max(1))
        matrix = smooth_counts(counts * found[:, None]) * present * present[:, None]
        return normalise_counts(matrix), [rows if keep else rows[:0] for rows, keep in zip(anchors, found)]

    matrix, anchors = count(choose_anchors(probs, given))
    if classes <= (32 if features is None else 100) and len(given) >= 100 * classes:
        refined = count(choose_anchors(refine_scores(probs, given, features, matrix), given))
        # Impure anchors can only lower agreement, so a class that the refined model lost keeps its first anchors.
        better = [len(rows) and refined[0][c, c] > matrix[c, c] - 0.02 for c, rows in enumerate(refined[1])]
        return count([new if take else old for new, old, take in zip(refined[1], anchors, better)])
    return matrix, anchors


def _doubts(
    probs: NDArray[Any], given: NDArray[Any], T: NDArray[Any], sizes: NDArray[Any], names: NDArray[Any], sampled: bool
) -> list[str]:
    doubts = []
    every = max(1, len(given) // 20_000)
    agreement = np.mean(probs[::every].argmax(1) == given[::every])
    if agreement > 0.95:
        doubts.append(
            f"The probabilities look memorised: they agree with {agreement:.0%} of the given labels, which hides any "
            "noise. Unless the labels really are clean, use cross-validated probabilities or an earlier epoch's."
        )
    if not sizes.all():
        doubts.append(
            f"T cannot be identified for the classes {names[sizes == 0][:10].tolist()}, which have no anchors: "
            "their rows are a guess. Use a better model, or pass trusted rows of those classes."
        )
    chance = 1 / np.sqrt(max(np.median(sizes), 25)) if sampled else 0
    if np.linalg.svd(T, compute_uv=False)[-1] < max(0.02, chance):
        doubts.append(
            "T cannot be identified: it is close to singular, so the given labels barely tell some classes apart. "
            "Use a better model, or train with trusted rows and SoftLabelBank."
        )
    return doubts
