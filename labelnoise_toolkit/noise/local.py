"""Noise that is concentrated in regions of feature space."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.cluster import KMeans

from .._arrays import as_features, check_count, check_fraction
from .base import Noiser, RandomState, flip_budget


class LocallyConcentratedNoiser(Noiser):
    """Split each class by k-means, and give whole clusters one random wrong label each.

    Clusters are taken in random order. The last is cut to the rows nearest its centre, so that exactly
    ``floor(rate * N)`` labels change.

    Args:
        rate: The share of labels that end up wrong.
        random_state: A seed or a numpy generator.
        clusters: Clusters in each class.
        classes: Every class, if some do not occur in the labels.
    """

    def __init__(
        self, rate: float, random_state: RandomState = None, *, clusters: int = 20, classes: Any = None
    ) -> None:
        super().__init__(random_state, classes)
        self.rate, self.clusters = check_fraction(rate, "rate"), check_count(clusters, "clusters", 1)

    def _flip(
        self, true: NDArray[Any], classes: int, rng: np.random.Generator, features: Any, probs: Any
    ) -> NDArray[Any]:
        if features is None:
            raise ValueError("Locally concentrated noise needs the data. Call corrupt(labels, features=X).")
        points = as_features(features, len(true))
        cluster, distance = np.zeros(len(true), np.int64), np.zeros(len(true))
        for label in np.unique(true).tolist():
            rows = np.flatnonzero(true == label)
            distinct = len({point.tobytes() for point in points[rows]})
            means = KMeans(min(self.clusters, distinct), n_init=1, random_state=rng.integers(2**31))
            distances = means.fit_transform(points[rows])
            cluster[rows], distance[rows] = label * self.clusters + distances.argmin(1), distances.min(1)
        turn = rng.permutation(classes * self.clusters)
        shift = rng.integers(1, classes, size=len(turn))
        flipped = np.lexsort((distance, turn[cluster]))[: flip_budget(self.rate, len(true))]
        noisy = true.copy()
        noisy[flipped] = (true[flipped] + shift[cluster[flipped]]) % classes
        return noisy
