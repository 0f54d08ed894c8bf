"""The values that pass between a criterion, its method and the method's parts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .trusted import TrustedBatch


@dataclass(frozen=True)
class Clock:
    """The number of training calls before this one, and of those that are warm-up."""

    step: int
    warmup_steps: int

    @property
    def warming_up(self) -> bool:
        return self.step < self.warmup_steps


@dataclass(frozen=True)
class Examples:
    """What the model is run on. Only the parts that run the model, or tell examples apart, see these.

    Attributes:
        inputs: What the model was called with.
        index: Each example's position in the training set, if the loop passes it.
    """

    inputs: Any
    index: Tensor | None = None


@dataclass(frozen=True)
class Units:
    """The things that carry a label, one to an example in a classifier. The statistical parts see only these.

    Attributes:
        logits: The live model's, of shape (units, classes).
        labels: As they were given. Only a noise model reads them.
    """

    logits: Tensor
    labels: Tensor


@dataclass(frozen=True)
class TrustedTerm:
    """The trusted rows to train on in one step, for ``weight * sum CE(model(inputs) + offset, true)``.

    Attributes:
        rows: Their inputs and true labels.
        weight: A row's weight.
        offset: The log of each class's share among trusted rows over its share among training rows.
        frozen: The weights that this term must leave without a gradient.
        seed: For dropout.
    """

    rows: TrustedBatch
    weight: float
    offset: Tensor
    frozen: frozenset[Tensor]
    seed: int


@dataclass(frozen=True)
class Targets:
    """What a batch is to be trained on. Nothing here carries a gradient.

    Attributes:
        probs: Each row's class probabilities; zeros for a row that has no target.
        weight: Each row's weight in the loss: 0 if it is held out, and the gate's value if it is unlabelled.
        count: What ``reduction="mean"`` divides the sum of the rows' losses by.
        trusted: The trusted rows of this step, if any.
    """

    probs: Tensor
    weight: Tensor
    count: Tensor
    trusted: TrustedTerm | None = None

    def with_probs(self, probs: Tensor, rows: Tensor) -> "Targets":
        """These targets, but with ``probs`` at full weight where the mask ``rows`` is set."""
        return replace(self, probs=probs.where(rows[:, None], self.probs), weight=self.weight.masked_fill(rows, 1))

    def row_losses(self, logits: Tensor) -> Tensor:
        """``-weight * sum_c probs[c] * log softmax(logits)[c]``, which is never negative."""
        log_probs = logits.log_softmax(1).clamp(min=torch.finfo(logits.dtype).min)  # 0 * -inf is NaN
        return torch.linalg.vecdot(log_probs, self.probs.to(logits)) * -self.weight.to(logits)


def face_value(labels: Tensor, like: Tensor) -> Tensor:
    """P(class | label) if no label were wrong: one-hot rows, and zeros for an unlabelled row."""
    return (labels[:, None] == torch.arange(like.shape[-1], device=labels.device)).to(like.dtype)


def plain_targets(units: Units) -> Targets:
    """Those of plain cross-entropy."""
    probs = face_value(units.labels, units.logits)
    labelled = probs.sum(1)
    return Targets(probs, labelled, labelled.sum())
