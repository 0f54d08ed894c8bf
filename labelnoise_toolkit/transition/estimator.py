"""Estimate the transition matrix from a noisy model's probabilities."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._agreement import TransitionWarning as TransitionWarning
from .._agreement import memorised, mismatched, renumbered, warn
from .._alignment import line_up, read_scored
from .._arrays import UNLABELLED, as_features, as_labels, check_positive, encode
from .anchors import choose_anchors, count_anchors, percentile_anchors, rank_rows
from .matrix import count_pairs, normalise_counts
from .refine import refine_scores
from .shrinkage import add_trusted, smooth_counts

type Rule = Literal["anchors", "percentile", "diaz_steele"]

MOST_CLASSES = 5000  # the matrix is then 200 MB, and several are held at once


class TransitionEstimator:
    """Estimate ``T[i, j]`` = P(given label j | true class i) from anchor points, for up to 5,000 classes.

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
    ) -> TransitionEstimator:
        """Estimate the matrix.

        Args:
            probs: Probabilities from a model of the given labels: cross-validated, held out, or at least from early
                in training.
            labels: The given labels, numbers or strings. Rows labelled -100 are left out.
            features: A vector for each row. The default rule uses them to find purer anchors, up to 100 classes.
            trusted: A pair ``(true, given)`` of label arrays for rows that were verified at random.
            classes: The label of each column. By default a frame's column names or a Categorical's order; failing
                those, numbers are column numbers and strings are sorted.
        """
        if getattr(probs, "ndim", 0) == 2:
            _check_size(probs.shape[1])  # before any pass over the data
        scored = read_scored(probs, labels, classes)
        probs, given, names = scored
        _check_size(len(names))
        points = None
        if features is not None:
            points = as_features(line_up(features, labels, "features"), len(given), sparse=True)
        labelled = np.flatnonzero(given != UNLABELLED)
        if len(labelled) < len(given):
            probs, given, points = probs[labelled], given[labelled], None if points is None else points[labelled]
        pairs = None if trusted is None else _read_pairs(trusted, names)
        if self.rule == "anchors":
            matrix, anchors = _from_anchors(probs, given, points)
        else:
            single = self.rule == "percentile"
            anchors = list(percentile_anchors(probs, self.percentile)[:, None]) if single else _predicted_as(probs)
            matrix = normalise_counts(np.stack([probs[rows].sum(0, dtype=np.float64) for rows in anchors]))
        sizes = np.array([len(rows) for rows in anchors], dtype=np.float64)
        doubts = memorised(scored) + mismatched(scored)
        if pairs is not None:
            verified = count_pairs(*pairs, len(names))
            doubts += renumbered(*pairs, names) or _unsampled(verified, given, names)
            matrix, sizes = add_trusted(matrix, sizes, verified), sizes + verified.sum(1)
        self.transition_, self.anchors_, self.classes_ = matrix, [labelled[rows] for rows in anchors], names
        self.warnings_ = doubts + _doubts(matrix, sizes, names, self.rule == "anchors")
        warn(self.warnings_)
        return self


def _check_size(classes: int) -> None:
    if classes > MOST_CLASSES:
        raise ValueError(
            f"TransitionEstimator takes up to {MOST_CLASSES:,} classes, not {classes:,}, as its matrix grows with "
            "their square. Merge classes, or use rank_suspects or SoftLabelBank, which need no matrix."
        )


def _predicted_as(probs: NDArray[Any]) -> list[NDArray[np.intp]]:
    predicted = probs.argmax(1)
    return [rows[predicted[rows] == label] for label, rows in enumerate(rank_rows(probs))]


def _read_pairs(trusted: Any, names: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    if not isinstance(trusted, tuple | list) or len(trusted) != 2:
        raise TypeError("trusted must be a pair (true, given): the verified labels, and those the rows first had.")
    pair = trusted[0], line_up(trusted[1], trusted[0], "trusted's given labels")
    true, given = (encode(as_labels(labels, "trusted"), names)[0] for labels in pair)
    if len(true) != len(given):
        raise ValueError(f"trusted has {len(true)} true labels and {len(given)} given ones. Pass both for each row.")
    both = (true != UNLABELLED) & (given != UNLABELLED)
    return true[both], given[both]


def _unsampled(verified: NDArray[Any], given: NDArray[Any], names: NDArray[Any]) -> list[str]:
    """Renumbering both of a row's labels leaves them in agreement, but leaves the last class empty."""
    expected = verified.sum() * np.mean(given == len(names) - 1)
    if names.dtype.kind == "U" or expected < 10 or verified[-1].any() or verified[:, -1].any():
        return []
    return [
        f"No trusted row has the last class, {names[-1]}, where a random sample would have {expected:.0f}. Check that "
        "they number their classes as the other rows do: a folder that lacks one shifts those after it."
    ]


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


def _doubts(T: NDArray[Any], sizes: NDArray[Any], names: NDArray[Any], sampled: bool) -> list[str]:
    doubts = []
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
