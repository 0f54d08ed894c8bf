"""Labels from several annotators."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._alignment import has_index
from ._arrays import UNLABELLED, as_labels, check_count, to_numpy


class Votes:
    """Annotators' votes, to pass to `SoftLabelBank` in place of ``labels``. Only the votes that were cast are kept.

    Args:
        matrix: Class numbers, with a row for each training row and a column for each annotator; -100 for no vote.

    Attributes:
        names: The annotators: a frame's column names, or else numbers.
        majority: Each row's commonest vote, the lowest class if there is a tie, and -100 if it has none.
        row, annotator, label: Of each vote. ``annotator`` is a position in ``names``.

    >>> Votes([[2, 2, 0], [-100, 1, -100], [-100, -100, -100]]).majority
    array([   2,    1, -100])
    """

    def __init__(self, matrix: Any) -> None:
        array = to_numpy(matrix)
        if array.ndim != 2 or hasattr(matrix, "toarray"):
            raise ValueError("Votes takes a dense matrix of rows by annotators. For a long table use Votes.from_table.")
        row, annotator = np.nonzero(array != UNLABELLED)
        names = np.asarray(matrix.columns) if has_index(matrix) else np.arange(array.shape[1])
        self._keep(row, annotator, array[row, annotator], names, len(array))

    @classmethod
    def from_table(cls, row: Any, annotator: Any, label: Any, *, rows: int | None = None) -> Votes:
        """From three columns with an entry for each vote.

        Args:
            row: The position of the training row.
            annotator: A name or a number.
            label: The class number.
            rows: The size of the training set, if its last rows have no vote.
        """
        row, annotator, label = as_labels(row, "row"), as_labels(annotator, "annotator"), as_labels(label, "label")
        if not len(row) == len(annotator) == len(label):
            raise ValueError("row, annotator and label differ in length. Pass three columns of one table.")
        if row.dtype.kind not in "iuf" or row.min() < 0:
            raise ValueError("row must hold positions in the training set, from 0. Map any other keys to those.")
        rows = int(row.max()) + 1 if rows is None else check_count(rows, "rows", int(row.max()) + 1)
        cast, votes = label != UNLABELLED, cls.__new__(cls)
        names, column = np.unique(annotator, return_inverse=True)
        votes._keep(row[cast], column[cast], label[cast], names, rows)
        return votes

    def __len__(self) -> int:
        return len(self.majority)

    def _keep(self, row: NDArray[Any], annotator: NDArray[Any], label: NDArray[Any], names: Any, rows: int) -> None:
        if not len(label):
            raise ValueError("There are no votes: all are -100. Pass the class numbers that annotators gave.")
        label = as_labels(label, "The votes")
        if label.dtype.kind not in "biuf" or label.min() < 0:
            raise ValueError("Votes must be class numbers from 0, and -100 for no vote. Encode names and gaps so.")
        order = np.lexsort((annotator, row))
        self.row, self.annotator, self.label = (column[order].astype(np.int64) for column in (row, annotator, label))
        if (twice := np.flatnonzero((np.diff(self.row) == 0) & (np.diff(self.annotator) == 0))).size:
            name, place = names[self.annotator[twice[0]]], self.row[twice[0]]
            raise ValueError(f"Annotator {name} has two votes on row {place}. Keep one of them.")
        classes = self.label.max() + 1
        pairs, counts = np.unique(self.row * classes + self.label, return_counts=True)
        best_first = pairs[np.argsort(-counts, kind="stable")]
        voted, first = np.unique(best_first // classes, return_index=True)
        self.names, self.majority = names, np.full(rows, UNLABELLED)
        self.majority[voted] = best_first[first] % classes
