"""The given label of every training row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import UNLABELLED, as_labels
from .._batch import Batch, check_range, read_index
from .._state import State, Stateful

_REMEDY = "Pass labels in the dataset's order, and wrap the dataset in IndexedDataset after splitting it."


class GivenLabels(Stateful):
    """Holds the labels, and checks batches and saved state against them."""

    saved = ("values",)

    def __init__(self, labels: Any) -> None:
        super().__init__()
        array = as_labels(labels)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                "labels must be the class numbers that the loop passes as targets, not text. "
                "Encode them with classes, labels = numpy.unique(names, return_inverse=True)."
            )
        self.values = torch.tensor(array.astype(np.int64))
        self.least_classes = max(int(array.max()) + 1, 2)
        check_range(self.values, self.least_classes, "labels")

    def __len__(self) -> int:
        return len(self.values)

    def locate(self, batch: Batch) -> Tensor:
        """The batch's row numbers, once its targets are known to be those rows' labels."""
        index = read_index(batch, len(self), "SoftLabelBank")
        stored = self.values.index_select(0, index)
        if not batch.checked:
            batch.set_aside(stored != batch.target, f"a target disagreed with the stored label at its index. {_REMEDY}")
        elif not torch.equal(stored, batch.target):
            row = (stored != batch.target).nonzero()[0, 0]
            raise ValueError(
                f"The stored label at index {index[row]} is {stored[row]}, which disagrees with the target, "
                f"{batch.target[row]}. {_REMEDY}"
            )
        return index

    def check_saved(self, state: State) -> None:
        if not torch.equal(state["values"].cpu(), self.values.cpu()):
            raise ValueError(
                f"The state was learned on other labels ({state['values'].numel():,} rows there, {len(self):,} here). "
                "Build the criterion from the same rows in the same order."
            )


def majority_of(votes: Tensor, classes: int) -> Tensor:
    """As `Votes.majority`, for a batch's rows of the matrix. A vote that is no class gives -1, which is refused."""
    cast = votes != UNLABELLED
    places = votes.long().clamp(0, classes - 1)
    counts = places.new_zeros(len(votes), classes).scatter_add_(1, places, cast.long())
    return counts.argmax(1).where(cast.any(1), UNLABELLED).where((~cast | (places == votes)).all(1), -1)
