"""From models' out-of-sample probabilities of the given labels to the probabilities of the true ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csc_array
from scipy.special import softmax

from ._arrays import UNLABELLED
from .transition.anchors import choose_anchors, count_anchors
from .transition.matrix import normalise_counts

_MOST_MATRIX_CLASSES = 200  # beyond this, wrong labels are taken to spread evenly, which needs no matrix
_MOST_ROWS = 20_000
_MOST_ENTRIES = 2**20
_OFFSET_PRECISION = 10.0
_UNEVEN_COST = 2.0  # nats for each nat by which an entry of T departs from an even spread


class NoiseModel(NamedTuple):
    """``P(true | row) = softmax(scores @ weights + offsets)``, and the label is then drawn from a row of ``T``.

    The scores are readings of one or more models' probabilities, its sources. Without ``T``, a label is right with
    probability ``kept``, and otherwise any other class.
    """

    weights: NDArray[np.float64]
    offsets: NDArray[np.float64]
    flips: NDArray[np.float64] | None
    kept: float
    T: NDArray[np.float64] | None  # stored by columns, as `likelihood` reads it

    def prior(self, sources: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
        """The probability of each true class, before the row's label is seen."""
        logits = self.offsets
        for weight, scores in zip(self.weights, _scores(sources, self.flips)):
            logits = logits + float(weight) * scores
        return _softmax_in_place(logits)

    def in_single_precision(self) -> NoiseModel:
        """Such a model reads float32 sources about twice as fast."""
        return NoiseModel._make(part.astype(np.float32) if isinstance(part, np.ndarray) else part for part in self)

    def likelihood(self, given: NDArray[Any]) -> NDArray[np.float64]:
        """The probability of each row's label, were its class each column in turn."""
        if self.T is not None:
            return self.T.T[given]
        classes = len(self.offsets)
        return np.where(given[:, None] == np.arange(classes), self.kept, (1 - self.kept) / (classes - 1))


def _softmax_in_place(logits: NDArray[Any]) -> NDArray[Any]:
    """Along rows. On short ones, argmax and einsum are quicker than max and sum."""
    logits -= logits[np.arange(len(logits)), logits.argmax(1), None]
    np.exp(logits, logits)
    logits *= 1 / np.einsum("ij->i", logits)[:, None]
    return logits


def _steady_flips(probs: NDArray[Any], given: NDArray[Any]) -> NDArray[np.float64] | None:
    """The rates at which classes take another's label throughout, and not only where they border on it.

    A calibrated model of the labels fits them as well with such flips as without, so no likelihood can find them.
    Only those that stand out from an even spread are given. The more classes show one, the less proof the rest need.
    """
    classes = probs.shape[1]
    if classes > _MOST_MATRIX_CLASSES:
        return None
    counts = count_anchors(choose_anchors(probs, given), given)
    rough, off_diagonal = normalise_counts(counts), ~np.eye(classes, dtype=bool)
    member, errors = _unmix(probs, rough).argmax(1), np.sqrt(rough * (1 - rough) / (counts.sum(1, keepdims=True) + 1))
    even = np.sort(rough[off_diagonal].reshape(classes, -1))[:, classes // 2 - 1, None] * (classes > 2)

    def found(doubt: float) -> NDArray[np.float64]:
        flips = np.zeros((classes, classes))
        for true, label in np.argwhere(off_diagonal & (rough - 2 * doubt * errors > even + 0.08)).tolist():
            if _is_steady(probs, given, np.flatnonzero(member == true), (true, label), doubt):
                flips[true, label] = 0.95 * rough[true, label]
        return flips

    flips = found(1)
    if (shown := flips.any(1).sum()) > 1:  # one class may show a flip by chance
        flips = found(max(1 - 2 * shown / classes, 0))
    return flips * (0.5 / flips.sum(1, keepdims=True).clip(0.5))


def _is_steady(
    probs: NDArray[Any], given: NDArray[Any], rows: NDArray[Any], flip: tuple[int, int], doubt: float
) -> bool:
    """Whether the third of a class's rows that are farthest from the label, less ``doubt`` standard errors, take it
    half as often as all do."""
    true, label = flip
    order = np.random.default_rng(0).permutation(rows)  # so that ties do not go by position
    labels = given[order[np.argsort(probs[order, label] / (probs[order, true] + 1e-9), kind="stable")]]
    flipped = labels[(labels == true) | (labels == label)] == label
    if len(farthest := flipped[: len(flipped) // 3]) < 20:
        return False
    return farthest.mean() - doubt * farthest.std() / np.sqrt(len(farthest)) > 0.5 * flipped.mean()


def _even_noise(probs: NDArray[Any], given: NDArray[Any]) -> float:
    """The share of labels that are spread over all other classes, as shown by those in a row's least likely classes.

    It is 0 unless they are nearly as common in the surest rows as in the next, which hard rows alone would not cause.
    """
    rows, classes = probs.shape
    own = probs[np.arange(rows), given, None]
    unlikely = ((classes // 2 - (probs < own).sum(1)) / (probs == own).sum(1)).clip(0, 1)  # ties share their places
    surest, next_surest, _ = np.array_split(unlikely[np.argsort(-probs.max(1))], 3)
    least = surest.mean() - surest.std() / np.sqrt(len(surest))
    if classes < 3 or least < 0.6 * next_surest.mean():
        return 0
    return min(least * (classes - 1) / (classes // 2), 0.95 * (1 - 1 / classes))


def _unmix(probs: NDArray[Any], T: NDArray[Any]) -> NDArray[Any]:
    """The mixture of the rows of ``T`` that makes each row of ``probs``. It is rough, and may be negative."""
    return probs @ np.linalg.solve(T.T @ T + 0.01 * np.eye(len(T), dtype=T.dtype), T.T)


def _scores(sources: Sequence[NDArray[Any]], flips: NDArray[Any] | None) -> list[NDArray[Any]]:
    """Each source's logarithm, and the first with its flips undone, so that their sum can bend as well as sharpen."""
    first = sources[0]
    unmixed = _unmix(first, flips + np.diag(1 - flips.sum(1))) if flips is not None and flips.any() else first
    return [*(np.log(probs.clip(1e-9)) for probs in sources), 3 * unmixed]


def fit_noise(
    sources: Sequence[NDArray[Any]], given: NDArray[Any], row_weights: NDArray[Any] | None = None
) -> NoiseModel:
    """The likeliest model of the labels, under weak priors, whose ``T`` holds the first source's steady flips."""
    classes, sample = sources[0].shape[1], np.flatnonzero(given != UNLABELLED)
    rows = min(len(sample), _MOST_ROWS, max(_MOST_ENTRIES // classes, 200))
    sample = np.sort(np.random.default_rng(0).choice(sample, rows, replace=False))
    sources, given = [probs[sample] for probs in sources], given[sample]
    counts = np.ones((rows, 1)) if row_weights is None else row_weights[sample, None] / row_weights[sample].mean()
    flips, usual = _steady_flips(sources[0], given), np.log(classes) + 2
    scores = np.stack(_scores(sources, flips), dtype=np.float64)
    scores = (scores - scores.mean(2, keepdims=True)).reshape(len(scores), -1)
    spread = scores.std(1) + 0.01  # on one scale, L-BFGS converges in a few dozen steps
    scores /= spread[:, None]
    floor = np.zeros((0, 0)) if flips is None else flips
    room, cuts = 1 - floor.sum(1, keepdims=True), np.cumsum([len(scores), classes, 1])
    by_label = csc_array((np.ones(rows), given, np.arange(rows + 1)), (classes, rows))  # sums the rows of each label

    def build(point: NDArray[Any]) -> NoiseModel:
        weights, offsets, (odds,), uneven = np.split(point, cuts)
        kept = 1 / (1 + (classes - 1) * np.exp(-odds))
        if flips is None:
            return NoiseModel(weights, offsets, None, kept, None)
        free = softmax(uneven.reshape(classes, classes) + odds * np.eye(classes), 1)
        return NoiseModel(weights, offsets, flips, kept, np.asfortranarray(floor + room * free))

    def cost(point: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        model, (weights, offsets, odds, uneven) = build(point), np.split(point, cuts)
        # Not @, here or below: numpy's BLAS threads would fight those of scipy's L-BFGS, and double the time.
        prior = np.einsum("k,ki->i", weights, scores).reshape(rows, classes)
        prior += offsets
        posterior = model.likelihood(given)
        posterior *= _softmax_in_place(prior)
        evidence = np.einsum("ij->i", posterior)[:, None] + 1e-300
        posterior *= counts / evidence
        residual = np.multiply(prior, counts, prior)
        residual -= posterior
        if model.T is None:
            by_odds, by_entry = counts.sum() * model.kept - posterior[np.arange(rows), given].sum(), np.zeros(0)
        else:
            found = (by_label @ posterior).T * (model.T - floor) / model.T.clip(1e-300)
            by_entry = found.sum(1, keepdims=True) * (model.T - floor) / room - found
            by_odds = np.trace(by_entry)
        size = np.sqrt(uneven**2 + 0.01)
        penalty = (0.1 * weights @ weights + _OFFSET_PRECISION * offsets @ offsets + 0.05 * (odds[0] - usual) ** 2) / 2
        gradient = [
            np.einsum("ki,i->k", scores, residual.ravel()) + 0.1 * weights,
            residual.sum(0) + _OFFSET_PRECISION * offsets,
            by_odds + 0.05 * (odds - usual),
            by_entry.ravel() + _UNEVEN_COST * uneven / size,
        ]
        return penalty + _UNEVEN_COST * size.sum() - (counts * np.log(evidence)).sum(), np.concatenate(gradient)

    start = np.concatenate([1.5 * spread / len(scores), np.zeros(classes), [usual - 1], np.zeros(floor.size)])
    bounds: list[Any] = [(0 if place < len(sources) else None, None) for place in range(len(start))]
    if (even := _even_noise(sources[0], given)) > 0:
        bounds[cuts[1]] = None, np.log((1 - even) * (classes - 1) / even)
    model = build(minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 60}).x)
    return model._replace(weights=model.weights / spread)
