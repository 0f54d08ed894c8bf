"""One call's arguments, and the checks on their values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arrays import UNLABELLED


@dataclass(frozen=True)
class Batch:
    """The checked arguments of a call.

    Attributes:
        logits: Float32 or float64, of shape (batch, classes).
        output: The logits in the precision that they came in.
        target: Class numbers, and -100 for an unlabelled row.
        inputs: What the model was called with, or None.
        index: The rows' positions as they were passed, or None.
        learning: Whether this is a training call.
        checked: Whether values may be read on this call, which waits for an accelerator.
        autocast: The device type and precision of the caller's autocast block, if any.
    """

    logits: Tensor
    output: Tensor
    target: Tensor
    inputs: Any
    index: Any
    learning: bool
    checked: bool
    autocast: tuple[str, torch.dtype] | None


def check_range(labels: Tensor, classes: int, name: str) -> None:
    values = labels.cpu().numpy()
    if values.size and (values.max() >= classes or values.min() < 0):
        bad = values[(values >= classes) | ((values < 0) & (values != UNLABELLED))]
        if bad.size:
            raise ValueError(
                f"{name} holds the label {bad[0]}, out of range for {classes} classes. "
                f"Number the classes from 0 to {classes - 1}, and mark an unlabelled row with -100."
            )


def read_index(batch: Batch, rows: int | None, owner: str) -> Tensor:
    """The batch's checked row numbers. ``rows`` is the size of the training set, if that is known."""
    if batch.index is None:
        raise ValueError(f"{owner} needs each row's position. Wrap the data in IndexedDataset and pass index=i.")
    index = torch.as_tensor(batch.index)
    if index.is_floating_point() or index.dtype == torch.bool or index.shape != batch.target.shape:
        raise ValueError(
            f"index must hold one whole row number for each of the {len(batch.target)} rows, not {index.dtype} of "
            f"shape {tuple(index.shape)}. Pass the index that IndexedDataset yields."
        )
    if batch.checked and len(index) and rows is not None:
        values = index.cpu().numpy()
        if values.min() < 0 or values.max() >= rows:
            raise ValueError(
                f"index runs from {values.min()} to {values.max()}, out of range for {rows} rows. "
                f"Wrap the data in IndexedDataset after splitting it, and build {owner} from those same rows."
            )
    return index.to(batch.target.device, torch.long, non_blocking=batch.target.is_cuda)


def cross_entropy(batch: Batch) -> Tensor:
    return F.cross_entropy(batch.logits, batch.target, reduction="none")
