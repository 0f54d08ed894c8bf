"""Signs that two accounts of the same rows agree too well, no better than chance, or under another numbering."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import linear_sum_assignment
lazy from scipy.sparse import csc_array

from ._alignment import Scored
from ._arrays import UNLABELLED

LEAST_ROWS = 50
"""Fewer rows than this say nothing about a table as a whole."""

_FOLDS = 4
_HEAVIEST_NOISE = 4  # wrong labels of one kind to each right one
_MOST_MATCHED_CLASSES = 1024


class TransitionWarning(UserWarning):
    """The data gives reason to doubt an estimate of the label noise."""


def warn(doubts: list[str]) -> None:
    for message in doubts:
        warnings.warn(message, TransitionWarning, stacklevel=3)


def memorised(scored: Scored) -> list[str]:
    probs, given = _sample(scored)
    agreement = np.mean(probs.argmax(1) == given)
    if agreement <= 0.95 or len(given) < LEAST_ROWS:
        return []
    return [
        f"The probabilities look memorised: they agree with {agreement:.0%} of the given labels, which hides any "
        "noise. Unless the labels really are clean, use cross-validated probabilities or an earlier epoch's."
    ]


def mismatched(scored: Scored) -> list[str]:
    """However heavy the noise, a model of the labels favours each row's own label more than another row's."""
    probs, given = _sample(scored)
    shares = np.bincount(given, minlength=probs.shape[1]) / len(given)
    if len(given) < LEAST_ROWS or shares.max() == 1:
        return []
    if len(moved := _moved_classes(probs, given, 4, 0)):
        return [
            "Some labels agree better with another class's column of the probabilities than with their own: "
            f"{_listed(scored.classes[moved], 'with')}. Pass classes= with each column's label."
        ]
    means = probs.mean(0)
    lift = probs[np.arange(len(given)), given] - means[given] - probs @ shares + means @ shares
    if _is_positive(lift, 2.5):
        return []
    return [
        "The probabilities agree with the labels only by chance, for the classes "
        f"{scored.classes[shares > 0][:10].tolist()}{' and the rest' * int((shares > 0).sum() > 10)}. Check that their "
        "rows are in the labels' order, and that the model has learned something."
    ]


def renumbered(true: NDArray[Any], seen: NDArray[Any], classes: NDArray[Any]) -> list[str]:
    """Whether trusted rows number their classes otherwise than the training rows do.

    Args:
        true: The trusted rows' class numbers.
        seen: The same rows in the training numbering: their given class numbers, or a model's probabilities.
        classes: The name of each class.
    """
    known = (true != UNLABELLED) & (seen != UNLABELLED if seen.ndim == 1 else True)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(known))[: _most_rows(len(classes))]
    scores = seen[rows] if seen.ndim == 2 else (seen[rows, None] == np.arange(len(classes))).astype(np.float32)
    if not len(moved := _moved_classes(scores, true[rows], 3, _HEAVIEST_NOISE)):
        return []
    return [
        "The trusted rows seem to number their classes otherwise than the training rows, as when a folder lacks one: "
        f"{_listed(classes[moved], 'looks like')}. Unless nearly all such labels really are wrong, give both sets the "
        "same numbering."
    ]


def renumbered_corrections(true: NDArray[Any], scored: Scored) -> list[str]:
    """`renumbered` for rows that may have been verified because they looked wrong. Those agree with the model."""
    doubts = renumbered(true, scored.given, scored.classes)
    return doubts if doubts and renumbered(true, scored.probs.argmax(1), scored.classes) else []


def _listed(pairs: NDArray[Any], verb: str) -> str:
    return ", ".join(f"{a!r} {verb} {b!r}" for a, b in pairs[:10].tolist()) + " and so on" * (len(pairs) > 10)


def _most_rows(classes: int) -> int:
    return min(50_000, 2**24 // classes)


def _sample(scored: Scored) -> tuple[NDArray[Any], NDArray[Any]]:
    rows = np.flatnonzero(scored.given != UNLABELLED)
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _most_rows(len(scored.classes))), replace=False)
    return scored.probs[rows], scored.given[rows]


def _moved_classes(scores: NDArray[Any], labels: NDArray[Any], errors: float, odds: float) -> NDArray[np.intp]:
    """Pairs of a label and the column that suits it better, by that many standard errors. Rows come in random order.

    Noise can make classes trade places too, so those in a closed circle must favour the new column by ``odds`` to 1.
    """
    if len(labels) < 2 * _FOLDS or scores.shape[1] > _MOST_MATCHED_CLASSES:
        return np.empty((0, 2), np.intp)
    rows, centred = np.arange(len(labels)), scores - scores.mean(0)
    fold, classes = rows % _FOLDS, scores.shape[1]
    one_hot = np.ones(len(rows)), fold * classes + labels, np.arange(len(rows) + 1)
    sums = (csc_array(one_hot, (_FOLDS * classes, len(rows))) @ centred).reshape(_FOLDS, classes, classes)
    total = sums.sum(0)
    others = np.stack([_match(total - own) for own in sums])  # a row is scored on a matching that it had no say in
    gain = centred[rows, others[fold, labels]] - centred[rows, labels]
    column = _match(total)
    group, present = np.arange(len(column)), np.bincount(labels, minlength=len(column)) > 0
    for _ in range(len(column)):  # classes that trade columns among themselves stand or fall together
        group = np.minimum(group, group[column])

    def has_moved(members: NDArray[np.bool_]) -> bool:
        mine = members[labels]
        new, own = scores[mine, column[labels[mine]]].sum(), scores[mine, labels[mine]].sum()
        return _is_positive(gain[mine], errors) and new > (odds if present[members].all() else min(odds, 1)) * own

    shifted = present & (column != np.arange(len(column)))
    moved = np.flatnonzero(shifted & np.isin(group, [g for g in np.unique(group[shifted]) if has_moved(group == g)]))
    return np.stack([moved, column[moved]], 1)


def _match(sums: NDArray[Any]) -> NDArray[np.intp]:
    """The best column for each label, no two the same. ``sums[i]`` is the sum of the scores of label i's rows."""
    return linear_sum_assignment(sums + 1e-6 * np.eye(len(sums)), maximize=True)[1]  # a tie moves nothing


def _is_positive(values: NDArray[Any], errors: float) -> bool:
    """Whether their sum is that many standard errors above 0."""
    return bool(values.sum(dtype=np.float64) > errors * np.linalg.norm(values) + 1e-6 * len(values))
