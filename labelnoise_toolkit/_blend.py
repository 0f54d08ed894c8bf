"""Blend the classifier's members into probabilities of the true class, on rows that they have not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, ndtr, softmax

from ._arrays import UNLABELLED
from ._posterior import fit_noise

type Sources = Sequence[NDArray[Any]]


class Blend:
    """The sources are the probabilities of the linear model, the networks, and any model of the verified rows alone.

    The noise model favours whichever source best predicts the given labels, which is seldom one that has learned to
    ignore their noise. So the networks also get a share of their own, as far as they are right more often.
    """

    def __init__(self, sources: Sources, given: NDArray[Any], weight: NDArray[Any]) -> None:
        self.noise = fit_noise(sources, given, weight)
        lead = weight * (sources[1].argmax(1) == given) - weight * (sources[0].argmax(1) == given)
        self._share = 2 * ndtr(lead.sum() / np.sqrt(lead @ lead + 1))
        self._correction: tuple[NDArray[Any], NDArray[Any]] | None = None

    def __call__(self, sources: Sources) -> NDArray[np.float64]:
        if self._correction is None:
            return self._without_verified(sources)
        weights, offsets = self._correction
        return softmax(np.tensordot(weights, self._scores(sources), 1) + offsets, 1)

    @property
    def refit_share(self) -> float:
        """What a linear model of the cleaned labels is worth beside the blend. Verified rows could not weigh one."""
        return 0.5 - self._share / 4 if self._correction is None else 0

    def prior(self, sources: Sources) -> NDArray[np.float64]:
        """The probabilities that ``noise.T`` was fitted with, and so the ones to judge labels by."""
        return self.noise.prior(sources) if self._correction is None else self(sources)

    def correct(self, sources: Sources, given: NDArray[Any], true: NDArray[Any]) -> None:
        """Let the verified rows weigh the sources afresh, and refit the matrix to the result."""
        verified, labelled = true != UNLABELLED, given != UNLABELLED
        self._correction = _regress(self._scores([probs[verified] for probs in sources]), true[verified])
        if self.noise.T is not None:
            prior, eye = self(sources), np.eye(len(self.noise.T))
            prior[verified] = eye[true[verified]]
            T = (eye + 1) / (len(eye) + 1)
            for _ in range(10):
                joint = prior[labelled] * T.T[given[labelled]]
                counts = (joint / joint.sum(1, keepdims=True)).T @ eye[given[labelled]] + 1 / len(eye)
                T = counts / counts.sum(1, keepdims=True)
            self.noise = self.noise._replace(T=T)

    def _without_verified(self, sources: Sources) -> NDArray[np.float64]:
        return (self.noise.prior(sources[:2]) + self._share * sources[1]) / (1 + self._share)

    def _scores(self, sources: Sources) -> NDArray[np.float64]:
        return np.log(np.stack([self._without_verified(sources), *sources]).clip(1e-9))


def _regress(scores: NDArray[Any], true: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Weights for several log-probabilities, and class offsets. The prior favours the first alone."""
    sources, rows, classes = scores.shape
    usual = np.eye(1, sources + classes)[0]
    precision = np.repeat([10.0, 4.0], [sources, classes])

    def cost(point: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        logs = log_softmax(np.tensordot(point[:sources], scores, 1) + point[sources:], 1)
        residual, pull = np.exp(logs), precision * (point - usual)
        residual[np.arange(rows), true] -= 1
        gradient = np.append(np.tensordot(scores, residual, 2), residual.sum(0))
        return pull @ (point - usual) / 2 - logs[np.arange(rows), true].sum(), gradient + pull

    bounds = [(0, None)] * sources + [(None, None)] * classes
    point = minimize(cost, usual, jac=True, method="L-BFGS-B", bounds=bounds).x
    return point[:sources], point[sources:]
