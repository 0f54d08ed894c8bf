"""Class weights, row weights and label smoothing, around any loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._arrays import UNLABELLED, as_floats, check_fraction
from ._batch import Batch
from ._devices import send


class Weighting:
    """Turns a row's ``loss`` into ``s * ((1 - e) * w[y] * loss - e * mean_c w[c] log p[c])``.

    ``w`` are the class weights, ``e`` the smoothing and ``s`` the row's weight. A mean divides by ``sum s * w[y]``.
    If ``loss`` is cross-entropy, that is what torch's gives.
    """

    def __init__(self, weight: Any, smoothing: float) -> None:
        self.smoothing = check_fraction(smoothing, "label_smoothing")
        self._weight = self._cast = None if weight is None else _class_weights(weight)

    def check(self, classes: int) -> None:
        if self._weight is not None and len(self._weight) != classes:
            raise ValueError(f"weight has {len(self._weight)} entries for {classes} classes. Pass one for each class.")

    def is_plain(self, batch: Batch) -> bool:
        return self._weight is None and not self.smoothing and batch.sample_weight is None

    def of_classes(self, like: Tensor) -> Tensor | None:
        """``w``, in the precision and on the device of ``like``, if there are class weights."""
        cast = self._cast
        if self._weight is not None and cast is not None and (cast.device, cast.dtype) != (like.device, like.dtype):
            with torch.inference_mode(False):
                self._cast = send(self._weight.to(like.dtype), like)
        return self._cast

    def of_rows(self, batch: Batch) -> Tensor:
        """``s * w[y]``, and 0 for an unlabelled row."""
        rows, classes = _sample_weights(batch), self.of_classes(batch.logits)
        return rows if classes is None else rows * classes.index_select(0, batch.target.clamp(min=0))

    def apply(self, losses: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The rows' weighted losses, and what their mean divides by."""
        rows = self.of_rows(batch)
        total = rows.sum()
        return self.smooth(losses * rows, batch.logits, _sample_weights(batch)), total.where(total > 0, 1)

    def smooth(self, losses: Tensor, logits: Tensor, row_weights: Tensor) -> Tensor:
        """``losses`` are weighted already."""
        if not self.smoothing:
            return losses
        log_probs, classes = logits.log_softmax(1), self.of_classes(logits)
        spread = (log_probs if classes is None else log_probs * classes).mean(1) * row_weights
        return (1 - self.smoothing) * losses - self.smoothing * spread


def _sample_weights(batch: Batch) -> Tensor:
    labelled = (batch.target != UNLABELLED).to(batch.logits.dtype)
    return labelled if batch.sample_weight is None else labelled * batch.sample_weight


def _class_weights(weight: Any) -> Tensor:
    array = as_floats(weight, "weight")
    if array.ndim != 1:
        raise ValueError(f"weight has shape {array.shape}. Pass one number for each class.")
    if not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise ValueError("weight must be finite, not negative and not all 0. Give a class that has no rows weight 0.")
    return torch.from_numpy(array.astype(np.float64))
