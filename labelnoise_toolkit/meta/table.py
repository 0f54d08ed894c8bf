"""One soft label for each training row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import UNLABELLED, as_labels, check_positive
from .._criterion import Batch, check_range, merge_repeats, read_index

_GIB = 2**30


class LabelTable:
    """Holds the given labels, checks batches against them, and stores a row of numbers for each.

    The rows are made after warm-up, when the model has shown the number of classes. Above 4 GiB they are float16.
    """

    def __init__(self, state: dict[str, Tensor], labels: Any, max_gib: float, device: Any = None) -> None:
        array = as_labels(labels)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                "labels must be the class numbers that the loop passes as targets, not text. "
                "Encode them with classes, labels = numpy.unique(names, return_inverse=True)."
            )
        self.state, self.max_gib = state, check_positive(max_gib, "max_gib")
        self.device = None if device is None else torch.device(device)
        state["labels"] = torch.tensor(array.astype(np.int64))
        self.least_classes = max(int(array.max()) + 1, 2)
        self.check(self.least_classes)

    def __len__(self) -> int:
        return len(self.state["labels"])

    def check(self, classes: int) -> None:
        check_range(self.state["labels"], classes, "labels")
        size = 2 * len(self) * classes / _GIB
        if size > self.max_gib:
            raise ValueError(
                f"A bank of {len(self):,} rows and {classes:,} classes takes {size:,.1f} GiB even in half precision, "
                f"over max_gib={self.max_gib:g}. Use MetaLabelNet, which stores nothing per row, or raise max_gib."
            )

    def locate(self, batch: Batch) -> Tensor:
        """The batch's row numbers, once its targets are known to be those rows' labels."""
        index = read_index(batch, len(self), "SoftLabelBank")
        if batch.checked:
            stored = self.state["labels"].index_select(0, index)
            if not torch.equal(stored, batch.target):
                row = (stored != batch.target).nonzero()[0, 0]
                raise ValueError(
                    f"The stored label at index {index[row]} is {stored[row]}, which disagrees with the target, "
                    f"{batch.target[row]}. Pass labels in the dataset's order, and wrap the dataset in "
                    "IndexedDataset after splitting it."
                )
        return index

    def one_hot(self, classes: int, rows: Any = slice(None)) -> Tensor:
        """The given labels as probabilities; an unlabelled row is uniform."""
        labels = self.state["labels"][rows, None]
        probs = torch.zeros(len(labels), classes, device=labels.device).scatter_(1, labels.clamp(min=0), 1)
        return probs.masked_fill_(labels == UNLABELLED, 1 / classes)

    def allocate(self, like: Tensor) -> None:
        if "bank" not in self.state:
            shape = len(self), like.shape[1]
            small = like.element_size() * shape[0] * shape[1] <= min(4, self.max_gib) * _GIB
            dtype = like.dtype if small else torch.float16
            self.state["bank"] = torch.zeros(shape, dtype=dtype, device=self.device or like.device)

    def read(self, index: Tensor, like: Tensor) -> Tensor:
        bank = self.state["bank"]
        return bank.index_select(0, index.to(bank.device)).to(like)

    def write(self, index: Tensor, rows: Tensor) -> None:
        bank = self.state["bank"]
        bank.index_copy_(0, index.to(bank.device), rows.to(bank))

    def average(self, index: Tensor, labels: Tensor, overruled: Tensor | None, pace: Tensor) -> tuple[Tensor, Tensor]:
        """Blend new soft labels into their rows' running means. Return those, and each row's latest ``overruled``.

        ``pace`` is the new label's share. A row starts at zero and is read divided by its sum, so its first visit
        counts in full with no counter.
        """
        self.allocate(labels)
        if "overruled" not in self.state:
            self.state["overruled"] = labels.new_zeros(len(self), 1)
        old, old_overruled = self.read(index, labels), self.state["overruled"].index_select(0, index)
        new = old.lerp(merge_repeats(index, labels), pace)
        new = new.where(new >= 0, old)  # false for NaN
        self.write(index, new)
        if overruled is None:
            overruled = old_overruled
        else:
            overruled = merge_repeats(index, overruled)
            self.state["overruled"].index_copy_(0, index, overruled.where(overruled >= 0, old_overruled))
        return new / new.sum(1, keepdim=True), overruled
