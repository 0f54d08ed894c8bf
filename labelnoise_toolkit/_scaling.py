"""Put feature columns on comparable scales, and narrow wide ones. A sparse matrix stays sparse."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
lazy from sklearn.utils.extmath import randomized_svd

from ._arrays import is_sparse, to_numpy

_MOST_DEVIATIONS = 10
_MOST_FILLED = 0.25
_MOST_ROWS = 20_000
_MOST_COLUMNS = 20_000


class Standardiser:
    """Learns each column's centre and scale. A sparse matrix loses its empty columns, and keeps most of its zeros.

    In a matrix that is mostly zeros, a rare word or category must stay small, or a model would memorise it. There a
    rare column is scaled by its range, and rows of unit length, as TF-IDF makes, are taken to be scaled already.
    """

    def __init__(self, x: Any) -> None:
        self.columns = used_columns(x) if is_sparse(x) else None
        x = self._select(x)
        self.mean, filled, lengths = x.mean(0), (x != 0).mean(0), (x * x).sum(1)
        span = (to_numpy(x.max(0)) - to_numpy(x.min(0))).ravel()
        if is_sparse(x):
            self.mean = np.where(filled > 0.5, self.mean, 0)
        centred = self._centre(x)
        spread = np.sqrt((centred * centred).mean(0))
        if filled.mean() > _MOST_FILLED:
            scale = np.maximum(spread, span / _MOST_DEVIATIONS)
        elif np.allclose(lengths[lengths > 0], 1, atol=1e-3):
            scale = np.ones_like(span)
        else:
            scale = np.where(filled > 0.5, 2 * spread, span)
        self.scale = np.where(span > 0, scale, np.inf)

    def __call__(self, x: Any) -> Any:
        x = self._centre(self._select(x))
        if not is_sparse(x):
            return x / self.scale
        x.data /= self.scale[x.indices]
        return x

    def _select(self, x: Any) -> Any:
        if self.columns is None:
            return to_numpy(x).astype(np.float64, copy=False)
        return select_columns(csr_array(x), self.columns).astype(np.float64)

    def _centre(self, x: Any) -> Any:
        return x - csr_array(np.ones((x.shape[0], 1))) @ csr_array(self.mean[None]) if is_sparse(x) else x - self.mean


class Narrower:
    """Learns the main directions of a sparse matrix, and gives rows along them."""

    def __init__(self, x: Any, most: int) -> None:
        self.columns = used_columns(x, _MOST_COLUMNS)
        x = select_columns(x[np.random.default_rng(0).permutation(x.shape[0])[:_MOST_ROWS]], self.columns)
        self.axes = randomized_svd(x, min(most, *x.shape), n_iter=2, random_state=0)[2].T

    def __call__(self, x: Any) -> NDArray[Any]:
        return select_columns(x, self.columns) @ self.axes


def used_columns(x: Any, most: int | None = None) -> NDArray[np.intp]:
    """The columns of a CSR matrix that hold the most entries. A hashed one has millions that hold none."""
    columns, counts = np.unique(x.indices, return_counts=True)
    return np.sort(columns[np.argsort(-counts, kind="stable")[:most]]) if len(columns) else np.arange(1)


def select_columns(x: Any, columns: NDArray[np.intp]) -> Any:
    """``x[:, columns]`` for sorted columns of a CSR matrix, at a cost that does not grow with its width."""
    places = np.searchsorted(columns, x.indices).clip(max=len(columns) - 1)
    kept = columns[places] == x.indices
    starts = np.append(0, kept.cumsum())[x.indptr]
    return type(x)((x.data[kept], places[kept], starts), shape=(x.shape[0], len(columns)))
