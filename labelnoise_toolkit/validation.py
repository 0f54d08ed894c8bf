"""How accurate is a model, when the validation labels are noisy too?"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._agreement import mismatched, renumbered, warn
from ._alignment import line_up, read_scored, read_trusted
from ._arrays import UNLABELLED, as_labels, check_fraction, encode, to_numpy
from .transition.matrix import check_transition, in_class_order, matrix_classes


class Accuracy(NamedTuple):
    """An estimate of accuracy on the true labels, its interval, and the accuracy on the given labels."""

    estimate: float
    low: float
    high: float
    noisy: float

    def __str__(self) -> str:
        return f"{self.estimate:.1%} (from {self.low:.1%} to {self.high:.1%}; {self.noisy:.1%} on the given labels)"


def estimate_accuracy(
    predictions: Any, labels: Any, *, T: Any = None, trusted: Any = None, classes: Any = None, level: float = 0.95
) -> Accuracy:
    """Estimate accuracy on the true labels from noisy validation labels, and either a matrix or some verified rows.

    With ``trusted``, the rows on which model and label agree, and those on which they differ, are each credited with
    the accuracy of their verified rows. That holds for any noise. With ``T``, the estimate is the mean of
    ``inverse(T)[label, prediction]``, which holds only if ``T`` is right and the noise depends on the class alone.

    Args:
        predictions: The model's labels or class probabilities, for rows that it was not trained on.
        labels: Their given labels. Rows labelled -100 are left out.
        T: ``T[i, j]`` is P(given label j | true class i).
        trusted: The verified labels of some of these rows, drawn at random: one a row with None where there is none,
            or a mapping from position to label.
        classes: The label of each column of the probabilities and of ``T``, as for `rank_suspects`.
        level: The interval's coverage. It allows for the sampling of rows, and not for any error in ``T``.

    >>> labels = [0] * 70 + [1] * 30 + [1] * 70 + [0] * 30
    >>> print(estimate_accuracy([0] * 100 + [1] * 100, labels, T=[[0.75, 0.25], [0.25, 0.75]]))
    90.0% (from 77.3% to 100.0%; 70.0% on the given labels)
    """
    if (T is None) == (trusted is None):
        raise ValueError("Pass exactly one of T= and trusted=. If you have both, trusted rows are the safer.")
    if not 0 < check_fraction(level, "level") < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    verified, truth = read_trusted(trusted, labels, predictions)
    predicted, given, names = _read(predictions, labels, truth, T, classes)
    labelled, tail = given != UNLABELLED, (1 - level) / 2
    if T is not None:
        estimate, low, high = _by_matrix(predicted[labelled], given[labelled], in_class_order(T, names), tail)
    else:
        if not labelled[verified].any():
            raise ValueError("trusted verifies no labelled row. Check some rows at random, 100 or so, or pass T=.")
        true = np.full(len(given), UNLABELLED)
        true[verified] = encode(truth, names)[0]
        warn(renumbered(true, given, names))
        estimate, low, high = _by_verified(predicted[labelled], given[labelled], true[labelled], tail)
    estimate, low, high = np.clip([estimate, low, high], 0, 1).tolist()
    return Accuracy(estimate, low, high, float((predicted == given)[labelled].mean()))


def _read(
    predictions: Any, labels: Any, truth: NDArray[Any], T: Any, classes: Any
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The predicted and given class numbers, and the classes."""
    given = as_labels(labels)
    if to_numpy(predictions).shape[1:] not in ((), (1,)):
        scored = read_scored(predictions, labels, classes)
        warn(mismatched(scored))
        return scored.probs.argmax(1), scored.given, scored.classes
    predicted = as_labels(line_up(predictions, labels, "predictions"), "predictions")
    if len(predicted) != len(given) or (predicted.dtype.kind == "U") != (given.dtype.kind == "U"):
        raise ValueError(f"predictions must hold {len(given)} labels, one a row, of the same type as the given ones.")
    every = np.concatenate([predicted, given, truth])
    if classes is None and T is not None:
        classes = matrix_classes(T, every)
    codes, names = encode(every, classes, None if T is None else len(check_transition(T)))
    predicted, given = codes[: len(given)], codes[len(given) : 2 * len(given)]
    if (given == UNLABELLED).all() or (predicted[given != UNLABELLED] == UNLABELLED).any():
        raise ValueError("Some rows must have a label, and each of those a prediction. -100 marks a row that has none.")
    return predicted, given, names


def _by_matrix(predicted: NDArray[Any], given: NDArray[Any], T: NDArray[Any], tail: float) -> tuple[float, ...]:
    if np.linalg.svd(T, compute_uv=False)[-1] < 1e-3:
        raise ValueError("T is singular, so the given labels cannot tell some classes apart. Pass trusted= instead.")
    scores = np.linalg.inv(T)[given, predicted]
    # The second term keeps an interval where every row scores the same.
    margin = NormalDist().inv_cdf(1 - tail) * np.sqrt(max(scores.var(), 2 / len(scores)) / len(scores))
    return scores.mean(), scores.mean() - margin, scores.mean() + margin


def _by_verified(predicted: NDArray[Any], given: NDArray[Any], true: NDArray[Any], tail: float) -> tuple[float, ...]:
    """The mean and quantiles of the posterior, with Jeffreys' prior on each of the three shares."""
    agrees, verified = predicted == given, true != UNLABELLED
    groups = agrees, ~agrees
    hits = np.array([np.sum(group & verified & (predicted == true)) for group in groups]) + 0.5
    misses = np.array([np.sum(group & verified & (predicted != true)) for group in groups]) + 0.5
    rng = np.random.default_rng(0)
    share = rng.beta(agrees.sum() + 0.5, (~agrees).sum() + 0.5, 10_000)
    right = rng.beta(hits, misses, (10_000, 2))
    draws = share * right[:, 0] + (1 - share) * right[:, 1]
    return hits / (hits + misses) @ [group.mean() for group in groups], *np.quantile(draws, [tail, 1 - tail])
