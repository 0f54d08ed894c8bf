"""Training rows whose class someone has checked since training began."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import UNLABELLED, as_labels
from .._batch import check_range
from .._state import Stateful, is_set, unset
from .values import Targets, face_value


class Verified(Stateful):
    """Their row numbers, in order, and their true classes."""

    saved = ("index", "true")

    def __init__(self) -> None:
        super().__init__()
        self.index, self.true = unset().long(), unset().long()

    def __bool__(self) -> bool:
        return is_set(self.index)

    def add(self, index: Any, true: Any, rows: int | None, classes: int) -> None:
        """A row that is verified again takes its new class. ``rows`` and ``classes`` are None and 0 if unknown."""
        if not len(index) and not len(true):
            return
        index, true = _numbers(index, "index"), _numbers(true, "true")
        if len(index) != len(true):
            raise ValueError(f"There are {len(true)} classes for {len(index)} rows. Pass one for each.")
        if rows is not None and (index.min() < 0 or index.max() >= rows):
            raise ValueError(f"index runs from {index.min()} to {index.max()}. Pass row numbers from 0 to {rows - 1}.")
        if true.min() < 0:
            raise ValueError("true holds a negative class. Pass only the rows whose class was verified.")
        check_range(true, classes or int(true.max()) + 1, "true")
        new = dict(zip(index.tolist(), true.tolist()))
        if clash := [row for row, label in zip(index.tolist(), true.tolist()) if new[row] != label]:
            raise ValueError(f"Row {clash[0]} is given two different classes. Pass one for it.")
        ordered = sorted((dict(zip(self.index.tolist(), self.true.tolist())) | new).items())
        self.index, self.true = (torch.tensor(column, device=self.index.device) for column in zip(*ordered))

    def classes_of(self, index: Tensor) -> Tensor:
        """-100 for a row that has not been verified."""
        if not self:
            return torch.full_like(index, UNLABELLED)
        known, true = self.index.to(index.device), self.true.to(index.device)
        places = torch.searchsorted(known, index.contiguous()).clamp_(max=len(known) - 1)
        return true[places].where(known[places] == index, UNLABELLED)

    def overrule(self, index: Tensor, probs: Tensor) -> Tensor:
        true = self.classes_of(index)
        return face_value(true, probs).where(true[:, None] >= 0, probs) if self else probs

    def targets(self, index: Tensor, targets: Targets) -> Targets:
        true = self.classes_of(index)
        return targets.with_probs(face_value(true, targets.probs), true >= 0)


def _numbers(values: Any, name: str) -> Tensor:
    array = as_labels(values, name)
    if array.dtype.kind not in "iuf" and (name, array.dtype.kind) != ("true", "b"):
        raise TypeError(f"{name} must hold whole numbers. Turn a mask into positions, and names into class numbers.")
    return torch.tensor(array.astype(np.int64))
