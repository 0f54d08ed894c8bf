"""Which labels are wrong?"""

import csv
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._agreement import memorised, mismatched, warn
from ._alignment import read_scored
from ._arrays import UNLABELLED, as_features, as_labels, check_count, is_sparse
from ._scaling import Narrower

_MOST_COLUMNS = 256
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+@-])""")


@dataclass(frozen=True, eq=False)
class Suspects:
    """Rows ranked from most to least suspect. Slice it for the top: ``suspects[:100]``.

    Attributes:
        index: Each row's position in the data.
        given: Its label.
        suggested: Its likeliest class. Far down the table this is the given label.
        confidence: The probability that the given label is wrong.
    """

    index: NDArray[np.intp]
    given: NDArray[Any]
    suggested: NDArray[Any]
    confidence: NDArray[Any]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> "Suspects":
        """A table of some rows, by position, slice or mask."""
        return Suspects(*(np.atleast_1d(column[rows]) for column in vars(self).values()))

    def __repr__(self) -> str:
        lines = [f"{'index':>8} {'given':>12} {'suggested':>12} {'confidence':>10}"]
        lines += [f"{i:>8} {a!r:>12} {b!r:>12} {c:>10.3f}" for i, a, b, c in self[:10]._rows()]
        return "\n".join(lines + [f"... {len(self):,} rows in all"] * (len(self) > 10))

    def _rows(self) -> Any:
        return zip(*(column.tolist() for column in vars(self).values()))

    def to_dict(self) -> dict[str, NDArray[Any]]:
        """The four columns, ready for ``pandas.DataFrame``."""
        return dict(vars(self))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table. A label that a spreadsheet would run as a formula gets a leading apostrophe."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(vars(self))
            for row in self._rows():
                writer.writerow(_FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in row)


def rank_suspects(probs: Any, labels: Any, *, classes: Any = None) -> Suspects:
    """Rank every labelled row by the probability that its label is wrong.

    Args:
        probs: Class probabilities that have not memorised the labels: soft labels, or cross-validated predictions.
        labels: The given labels, numbers or strings. Rows labelled -100 are left out.
        classes: The label of each column. By default a frame's column names or a Categorical's order; failing those,
            numbers are column numbers and strings are sorted.

    >>> rank_suspects([[0.9, 0.1], [0.8, 0.2]], ["cat", "dog"])
       index        given    suggested confidence
           1        'dog'        'cat'      0.800
           0        'cat'        'cat'      0.100
    """
    probs, given, names = scored = read_scored(probs, labels, classes)
    warn(memorised(scored) + mismatched(scored))
    rows = np.flatnonzero(given != UNLABELLED)
    return suspects_table(rows, given[rows], probs.argmax(1)[rows], probs[rows, given[rows]], names)


def rows_to_verify(features: Any, budget: int, *, random_state: int | None = None) -> NDArray[np.intp]:
    """Rows worth verifying as a trusted set: the most typical row of each of ``budget`` k-means clusters.

    Args:
        features: A vector for each row, best a hidden layer of a model after warm-up. Only direction counts.
            A sparse matrix is not made dense.
        budget: How many rows to choose.
        random_state: A seed.
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances_argmin_min
    from sklearn.preprocessing import normalize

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
    rows: NDArray[Any], given: NDArray[Any], best: NDArray[Any], own: NDArray[Any], names: NDArray[Any]
) -> Suspects:
    """Sort rows by ``own``, the probability of their given label."""
    order = np.argsort(own)
    return Suspects(rows[order], names[given[order]], names[best[order]], (1 - own[order].astype(float)).clip(0))


def class_names(classes: Any, count: int) -> NDArray[Any]:
    names = np.arange(count) if classes is None else as_labels(classes, "classes")
    if len(names) != count:
        raise ValueError(f"classes has {len(names)} names for {count} classes. Pass one for each, in order.")
    return names
