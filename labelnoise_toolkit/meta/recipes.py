"""Class weights, row weights and mixup, on soft targets."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._arrays import UNLABELLED
from .._batch import Batch
from .values import Targets


def weighted(targets: Targets, batch: Batch, class_weights: Tensor | None) -> Targets:
    """Give the rows their weights ``s``, and make a mean divide by ``sum s * <class_weights, probs>``.

    So a class's weight goes to the rows that are thought to belong to it, and not to those that wrongly bear its label.
    """
    rows = targets.weight.where(batch.target == UNLABELLED, 1)  # a held-out row counts, though it adds no loss
    worth = torch.ones_like(rows) if class_weights is None else targets.probs @ class_weights
    sample = torch.ones_like(rows) if batch.sample_weight is None else batch.sample_weight
    total, labelled = (rows * worth * sample).sum(), (batch.target != UNLABELLED).any()
    count = total.where(labelled & (total > 0), total.clamp(min=1))
    term = targets.trusted
    if term is not None:
        typical = rows @ worth / rows.sum()
        term = replace(term, weight=term.weight / typical.where(typical > 0, 1))
    return replace(targets, weight=targets.weight * sample, count=count, trusted=term, least_count=0)


def refuse_second_labels(logits: Tensor, labels: Tensor, criterion: object) -> None:
    """Mixup is often written as two calls on the same logits. Each would be learned from as if it were unmixed."""
    if logits.grad_fn is None:
        return
    notes: Any = logits.grad_fn.metadata  # they live as long as this forward pass's graph
    first = notes.setdefault((id(criterion), logits.output_nr), labels)
    if first is not labels and not torch.equal(first, labels):
        raise ValueError(
            "These logits were passed with other labels a moment ago, as mixup does. Get the unmixed batch's "
            "criterion.targets(...), and take criterion.loss(mixed_logits, targets.mix(shares))."
        )
