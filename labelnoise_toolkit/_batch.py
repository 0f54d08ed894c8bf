"""One call's arguments, and the checks on their values."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arrays import UNLABELLED, as_floats
from ._compat import is_sigmoid_output
from ._devices import LateFaults, on_host, send
from ._models import class_logits, is_one_logit, logits_of
from ._positions import Layout, Positions


@dataclass(frozen=True)
class Batch:
    """The checked arguments of a call.

    Attributes:
        logits: Float32 or float64, of shape (batch, classes). A binary model's one logit ``z`` is ``(0, z)`` here.
        output: The logits in the precision that they came in.
        target: Class numbers, and -100 for an unlabelled row.
        inputs: What the model was called with, or None.
        index: The rows' positions as they were passed, or None.
        learning: Whether this is a training call.
        checked: Whether values may be read on this call, which waits for an accelerator.
        autocast: The device type and precision of the caller's autocast block, if any.
        sample_weight: Each row's weight, in the precision of ``logits``, or None. `Criterion` applies it.
        faults: Takes note of bad values that were not read on this call.
        positions: For tokens, pixels or multi-label data: the labelled positions. Each is then a row of ``logits``,
            ``output``, ``target`` and ``sample_weight``, while ``inputs`` and ``index`` stay as they were passed.
    """

    logits: Tensor
    output: Tensor
    target: Tensor
    inputs: Any
    index: Any
    learning: bool
    checked: bool
    autocast: tuple[str, torch.dtype] | None
    sample_weight: Tensor | None = None
    faults: LateFaults = field(default_factory=LateFaults, repr=False)
    positions: Positions | None = None

    def set_aside(self, bad: Tensor, fault: str) -> None:
        """On a call that is not checked: make those rows unlabelled, and have a later call raise the fault."""
        self.faults.note(bad, fault)
        self.target.masked_fill_(bad, UNLABELLED)


def read_pair(
    output: Any, target: Any, layout: Layout, checked: bool = True
) -> tuple[Tensor, Tensor, Positions | None]:
    """Logits with a column for each class, a whole label for each of their rows, and the positions that those are from.

    The labels' range is not looked at.
    """
    raw = passed = logits_of(output)
    if 0 in raw.shape[1:] or not raw.is_floating_point():
        raise ValueError(
            f"logits must be floats of shape (batch, classes), or (batch,) for two classes, not {tuple(raw.shape)} "
            f"{raw.dtype}. Pass the model's output as it is."
        )
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor of class numbers, not {type(target).__name__}. Encode it first.")
    positions = Positions.labelled(target) if layout.has_positions(raw) else None
    if positions is not None:
        raw, target = layout.take(raw, positions), positions.take(target)
        positions = Positions(positions.shape, send(positions.kept, raw))
    logits, binary = class_logits(raw), is_one_logit(raw)
    if binary:
        if is_sigmoid_output(passed):
            raise ValueError("The model ends in a sigmoid. Remove that and pass the logit, as for BCEWithLogitsLoss.")
        target = binary_labels(target, checked or on_host(target))
    if target.shape == logits.shape or (binary and target.is_floating_point()):
        raise ValueError(
            "target holds soft or one-hot labels, as mixup makes, but noise is modelled on the label that was "
            f"given. Pass {'0 or 1 for each row, or -100 for none' if binary else 'class numbers of shape (batch,)'}. "
            "For mixup, SoftLabelBank and MetaLabelNet have criterion.targets(...).mix(shares). For several labels a "
            "row, use MetaLabelNet(..., multi_label=True)."
        )
    if target.shape != (len(logits),):
        raise ValueError(f"target has shape {tuple(target.shape)}. Pass one class number a row: ({len(logits)},).")
    if target.is_floating_point():
        raise TypeError(f"target must hold whole class numbers, not {target.dtype}. Use target.long().")
    return logits, target, positions


def binary_labels(labels: Tensor, checked: bool = True) -> Tensor:
    """Turn labels as torch's binary losses take them, perhaps floats and perhaps in a column, into class numbers.

    Floats other than 0, 1 and -100 are left for the caller to refuse. If they cannot be read they become -1, no class.
    """
    labels = labels.reshape(-1) if is_one_logit(labels) else labels
    if not labels.is_floating_point():
        return labels
    valid = (labels == 0) | (labels == 1) | (labels == UNLABELLED)
    return labels if checked and not valid.all() else labels.where(valid, -1).long()


def check_range(labels: Tensor, classes: int, name: str) -> None:
    values = labels.cpu().numpy()
    if values.size and (values.max() >= classes or values.min() < 0):
        bad = values[(values >= classes) | ((values < 0) & (values != UNLABELLED))]
        if bad.size:
            raise ValueError(
                f"{name} holds the label {bad[0]}, out of range for {classes} classes. "
                f"Number the classes from 0 to {classes - 1}, and mark an unlabelled row with -100."
            )


def check_labels(batch: Batch, passed: Tensor) -> None:
    """``passed`` is the target as the caller gave it, which may still be on the host."""
    classes = batch.logits.shape[1]
    if batch.checked or on_host(passed):
        check_range(passed.long(), classes, "target")
    else:
        batch.set_aside(
            (batch.target.clamp(0, classes - 1) != batch.target) & (batch.target != UNLABELLED),
            f"target held a label out of range for {classes} classes. Number the classes from 0 to {classes - 1}, and "
            "mark an unlabelled row with -100.",
        )


def read_sample_weight(batch: Batch, passed: Any) -> Tensor:
    weight = passed if isinstance(passed, Tensor) else torch.from_numpy(as_floats(passed, "sample_weight").copy())
    if (positions := batch.positions) is not None:
        if weight.shape not in (positions.shape, positions.shape[:1]):
            raise ValueError(f"sample_weight has shape {tuple(weight.shape)}. Pass one a row, or one a position.")
        weight = positions.take(weight) if weight.dim() > 1 else weight[positions.example.to(weight.device)]
    if weight.shape != batch.target.shape:
        raise ValueError(f"sample_weight has shape {tuple(weight.shape)}. Pass one a row: ({len(batch.target)},).")
    weight = weight.to(batch.logits.dtype)
    bad = ~weight.isfinite() | (weight < 0)
    fault = "sample_weight held a negative or non-finite value. To leave a row out of the loss, give it 0."
    if batch.checked or on_host(weight):
        if bad.any():
            raise ValueError(fault)
        return send(weight, batch.logits)
    batch.set_aside(bad, fault)
    return weight.masked_fill(bad, 0)


def read_index(batch: Batch, rows: int | None, owner: str) -> Tensor:
    """The batch's checked row numbers. ``rows`` is the size of the training set, if that is known."""
    if batch.index is None:
        raise ValueError(f"{owner} needs each row's position. Wrap the data in IndexedDataset and pass index=i.")
    index, (count, *_) = torch.as_tensor(batch.index), (batch.positions or batch.target).shape
    if index.is_floating_point() or index.dtype == torch.bool or index.shape != (count,):
        raise ValueError(
            f"index must hold one whole row number for each of the {count} rows, not {index.dtype} of "
            f"shape {tuple(index.shape)}. Pass the index that IndexedDataset yields."
        )
    index = index.long()
    if rows is None or not len(index):
        return send(index, batch.target)
    remedy = f"Wrap the data in IndexedDataset after splitting it, and build {owner} from those same rows."
    if batch.checked or on_host(index):
        values = index.cpu().numpy()
        if values.min() < 0 or values.max() >= rows:
            raise ValueError(
                f"index runs from {values.min()} to {values.max()}, out of range for {rows} rows. {remedy}"
            )
        return send(index, batch.target)
    inside = index.clamp(0, rows - 1)
    batch.set_aside(inside != index, f"index was out of range for {rows} rows. {remedy}")
    return inside


def cross_entropy(batch: Batch) -> Tensor:
    return F.cross_entropy(batch.logits, batch.target, reduction="none")
