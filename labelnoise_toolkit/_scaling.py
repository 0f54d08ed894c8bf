"""Put feature columns on comparable scales, and narrow wide ones. A sparse matrix stays sparse."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import is_sparse, to_numpy

_MOST_DEVIATIONS = 10
_MOST_ROWS = 20_000
_MOST_COLUMNS = 20_000


class Standardiser:
    """Learns each column's centre and scale. A sparse matrix loses its empty columns, and is not centred."""

    def __init__(self, x: Any) -> None:
        self.columns = used_columns(x) if is_sparse(x) else None
        if self.columns is None:
            self.mean, spread = x.mean(0, dtype=np.float64), x.std(0, dtype=np.float64)
        else:
            from sklearn.utils.sparsefuncs import mean_variance_axis

            x = select_columns(x, self.columns).astype(np.float64)
            spread = np.sqrt(mean_variance_axis(x, 0)[1])
        span = (to_numpy(x.max(0)).astype(np.float64) - to_numpy(x.min(0))).ravel()
        # The floor keeps a column that is nearly always the same, such as a rare word, from being blown up.
        self.scale = np.where(span > 0, np.maximum(spread, span / _MOST_DEVIATIONS), np.inf)

    def __call__(self, x: Any) -> Any:
        if self.columns is None:
            return (to_numpy(x) - self.mean) / self.scale
        from scipy.sparse import csr_array

        x = select_columns(csr_array(x), self.columns).astype(np.float64)
        x.data /= self.scale[x.indices]
        return x


class Narrower:
    """Learns the main directions of a sparse matrix, and gives rows along them."""

    def __init__(self, x: Any, most: int) -> None:
        from sklearn.utils.extmath import randomized_svd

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
