"""The values that pass between a criterion, its method and the method's parts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._criterion import full_precision
from .._positions import Positions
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
        positions: Where each is in the batch, if an example has many.
        class_weights: Those of the loss, if any.
    """

    logits: Tensor
    labels: Tensor
    positions: Positions | None = None
    class_weights: Tensor | None = None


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
    weight: float | Tensor
    offset: Tensor
    frozen: frozenset[Tensor]
    seed: int


@dataclass(frozen=True)
class Targets:
    """What a batch is to be trained on. Nothing here carries a gradient.

    Attributes:
        probs: Each row's class probabilities; zeros for a row that has no target.
        weight: Each row's weight in the loss: 0 if it is held out, and the gate times its certainty if unlabelled.
        count: What ``reduction="mean"`` divides the sum of the rows' losses by.
        trusted: The trusted rows of this step, if any.
        least_count: A floor under ``count``, so that a batch of unlabelled rows weighs as much as the gate at most.
        positions: For tokens, pixels or multi-label data: the labelled positions, each of which is a row here.
    """

    probs: Tensor
    weight: Tensor
    count: Tensor
    trusted: TrustedTerm | None = None
    least_count: int = 1
    positions: Positions | None = None

    def with_probs(self, probs: Tensor, rows: Tensor) -> Targets:
        """These targets, but with ``probs`` at full weight where the mask ``rows`` is set."""
        return replace(self, probs=probs.where(rows[:, None], self.probs), weight=self.weight.masked_fill(rows, 1))

    def mix(self, shares: Tensor) -> Targets:
        """The targets of a batch that mixup or CutMix made, whose row ``i`` is ``shares[i, j]`` of row ``j``.

        A transform gives that matrix as its labels, if it is passed ``arange(batch)``. Spare columns are ignored.

        >>> Targets(torch.eye(2), torch.ones(2), torch.tensor(2.0)).mix(torch.tensor([[0.75, 0.25], [0, 1]])).probs
        tensor([[0.7500, 0.2500],
                [0.0000, 1.0000]])
        """
        if self.positions is not None:
            raise ValueError("mix() takes one label a row. For tokens or pixels, cut and paste the labels themselves.")
        rows = len(self.probs)
        if shares.dim() != 2 or not len(shares) == rows <= shares.shape[1]:
            raise ValueError(
                f"shares has shape {tuple(shares.shape)}, not ({rows}, {rows}). Give the transform arange({rows}) as "
                "its labels, and the batch size as its number of classes."
            )
        mixed = shares[:, :rows].to(self.probs) * self.weight
        weight = mixed.sum(1)
        with full_precision(mixed):
            probs = mixed @ self.probs / weight[:, None].clamp(min=torch.finfo(weight.dtype).tiny)
        return replace(self, probs=probs, weight=weight)

    def row_losses(self, logits: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """``-weight * sum_c class_weights[c] * probs[c] * log softmax(logits)[c]``, which is never negative."""
        log_probs = logits.log_softmax(1).clamp(min=torch.finfo(logits.dtype).min)  # 0 * -inf is NaN
        probs = self.probs.to(logits) if class_weights is None else self.probs.to(logits) * class_weights
        return torch.linalg.vecdot(log_probs, probs) * -self.weight.to(logits)


def face_value(labels: Tensor, like: Tensor) -> Tensor:
    """P(class | label) if no label were wrong: one-hot rows, and zeros for an unlabelled row."""
    return (labels[:, None] == torch.arange(like.shape[-1], device=labels.device)).to(like.dtype)


def plain_targets(units: Units) -> Targets:
    """Those of plain cross-entropy."""
    probs = face_value(units.labels, units.logits)
    labelled = probs.sum(1)
    return Targets(probs, labelled, labelled.sum())
