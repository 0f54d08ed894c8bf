"""Which labels are wrong?"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.cluster import KMeans
lazy from sklearn.metrics import pairwise_distances_argmin_min
lazy from sklearn.preprocessing import normalize

from ._agreement import LEAST_ROWS, memorised, mismatched, renumbered_corrections, warn
from ._alignment import read_scored, read_trusted
from ._arrays import UNLABELLED, as_features, as_labels, check_count, encode, is_sparse
from ._confidence import Opinions, assess, hear
from ._posterior import fit_noise
from ._scaling import Narrower
from .suspects import Suspects as Suspects

_MOST_COLUMNS = 256
_BLOCK_ENTRIES = 2**17  # so that a block stays in the cache


def rank_suspects(
    probs: Any, labels: Any, *, classes: Any = None, trusted: Any = None, calibrate: bool = True
) -> Suspects:
    """Rank every labelled row by the probability that its label is wrong.

    A model of the given labels doubts hard rows as well as wrong ones, so a model of the noise is fitted to tell them
    apart. It warns if the probabilities look memorised, or seem to belong to other rows or classes.

    Args:
        probs: Class probabilities that have not memorised the labels, best cross-validated.
        labels: The given labels, numbers or strings. Rows labelled -100 are left out.
        classes: The label of each column. By default a frame's column names or a Categorical's order; failing those,
            numbers are column numbers and strings are sorted.
        trusted: Verified labels: one a row with None where there is none, or a mapping from position to label. Those
            drawn at random calibrate the other rows' confidence.
        calibrate: False if ``probs`` already takes each row's label into account, as soft labels do. The confidence is
            then 1 less the label's probability, as it also is for fewer than 50 rows.

    >>> rank_suspects([[0.9, 0.1], [0.8, 0.2]], ["cat", "dog"])
       index        given    suggested confidence
           1        'dog'        'cat'      0.800
           0        'cat'        'cat'      0.100
    """
    anchor = probs
    probs, given, names = scored = read_scored(probs, labels, classes)
    verified, truth = read_trusted(trusted, labels, anchor)
    true = np.full(len(given), UNLABELLED)
    if len(verified):
        true[verified] = encode(truth, names)[0]
    warn((memorised(scored) if calibrate else []) + mismatched(scored) + renumbered_corrections(true, scored))
    rows = np.flatnonzero(given != UNLABELLED)
    own = probs[rows, given[rows]].astype(np.float64)
    if not calibrate or len(rows) < LEAST_ROWS:
        return suspects_table(rows, given[rows], probs.argmax(1)[rows], own, names, true=true[rows])
    model, heard = fit_noise([probs], given).in_single_precision(), []
    for block in np.array_split(rows, min(len(rows), probs.size // _BLOCK_ENTRIES + 1)):
        raw = probs.take(block, 0).astype(np.float32, copy=False)
        heard.append(hear(model.prior([raw]), model.likelihood(given[block]), raw, given[block]))
    best, wrong, interval = assess(Opinions(*map(np.concatenate, zip(*heard))), given[rows], true[rows])
    return suspects_table(rows, given[rows], best, 1 - wrong, names, true=true[rows], interval=interval)


def rows_to_verify(features: Any, budget: int, *, random_state: int | None = None) -> NDArray[np.intp]:
    """Rows worth verifying as a trusted set: the most typical row of each of ``budget`` k-means clusters.

    Args:
        features: A vector for each row, best a hidden layer of a model after warm-up. Only direction counts.
            A sparse matrix is not made dense.
        budget: How many rows to choose.
        random_state: A seed.
    """
    points = normalize(as_features(features, sparse=True))
    if check_count(budget, "budget", 1) > (rows := points.shape[0]):
        raise ValueError(f"budget is {budget}, but there are {rows} rows. Ask for no more than that.")
    if is_sparse(points) and points.shape[1] > _MOST_COLUMNS:  # the centres are dense
        points = normalize(Narrower(points, _MOST_COLUMNS)(points))
    sample = np.sort(np.random.default_rng(random_state).permutation(rows)[: 100 * budget])  # ample for centres
    means = KMeans(budget, n_init=1, max_iter=15, random_state=random_state).fit(points[sample])
    clusters, distances = pairwise_distances_argmin_min(points, means.cluster_centers_)
    order = np.argsort(distances)
    typical = np.unique(clusters[order], return_index=True)[1]
    spare = np.delete(order, typical)[: budget - len(typical)]  # duplicate rows can leave clusters empty
    return np.sort(np.concatenate([order[typical], spare]))


def suspects_table(
    rows: NDArray[Any],
    given: NDArray[Any],
    best: NDArray[Any],
    own: NDArray[Any],
    names: NDArray[Any],
    *,
    true: NDArray[Any] | None = None,
    interval: tuple[float, float] | None = None,
) -> Suspects:
    """Sort rows by ``own``, the probability of their given label.

    Args:
        rows: Each row's position in the data.
        given: Its class number.
        best: The class number to suggest.
        own: NaN for a row that was never assessed, which then gets the other rows' mean.
        names: The name of each class.
        true: Its verified class number, or -100.
        interval: Bounds on the share of wrong labels.
    """
    verified = np.zeros(len(rows), bool) if true is None else true != UNLABELLED
    if true is not None:
        best, own = np.where(verified, true, best), np.where(verified, true == given, own)
    assessed = ~np.isnan(own)
    # Half a row of doubt keeps the mean off 0 and 1.
    own = np.where(assessed, own, (own[assessed].sum(dtype=np.float64) + 0.5) / (assessed.sum() + 1)).astype(own.dtype)
    order, best = np.argsort(own), np.where(assessed, best, given)
    columns = rows[order], names[given[order]], names[best[order]], (1 - own[order].astype(float)).clip(0)
    return Suspects(*columns, assessed[order], verified[order], interval)


def class_names(classes: Any, count: int) -> NDArray[Any]:
    names = np.arange(count) if classes is None else as_labels(classes, "classes")
    if len(names) != count:
        raise ValueError(f"classes has {len(names)} names for {count} classes. Pass one for each, in order.")
    return names
