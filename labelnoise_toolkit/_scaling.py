"""Put feature columns on comparable scales, and narrow wide ones. A sparse matrix stays sparse."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import is_sparse, to_numpy

_MOST_DEVIATIONS = 10
_MOST_ROWS = 20_000
_MOST_COLUMNS = 20_000


def column_spread(x: Any) -> NDArray[np.float64]:
    """Each column's standard deviation."""
    if not is_sparse(x):
        return x.std(0, dtype=np.float64)
    from sklearn.utils.sparsefuncs import mean_variance_axis

    return np.sqrt(mean_variance_axis(x.astype(np.float64), 0)[1])


def column_scales(x: Any) -> NDArray[np.float64]:
    """Each column's spread, with a floor so that one which is nearly always the same is not blown up."""
    span = (to_numpy(x.max(0)).astype(np.float64) - to_numpy(x.min(0))).ravel()
    return np.where(span > 0, np.maximum(column_spread(x), span / _MOST_DEVIATIONS), 1)


def divide_columns(x: Any, scales: NDArray[Any]) -> Any:
    if not is_sparse(x):
        return x / scales
    x = x.copy()
    x.data /= scales[x.indices]
    return x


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


def narrow(x: Any, most: int) -> NDArray[Any]:
    """A sparse matrix's rows along its main directions."""
    from sklearn.utils.extmath import randomized_svd

    x = select_columns(x, used_columns(x, _MOST_COLUMNS))
    rows = np.random.default_rng(0).permutation(x.shape[0])[:_MOST_ROWS]
    return x @ randomized_svd(x[rows], min(most, len(rows), x.shape[1]), n_iter=2, random_state=0)[2].T
