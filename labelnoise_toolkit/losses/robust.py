"""Small robust losses from the literature. They need no matrix and no trusted rows."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._arrays import check_count, check_fraction, check_positive
from .._batch import Batch, cross_entropy, read_index
from .._criterion import Criterion, Reduction
from .._distributed import gather_rows
from .._rows import RowTable, Storage
from .._state import State, unset

_ELR_STRENGTH = 3.0


class GCE(Criterion):
    """Generalised cross-entropy (Zhang and Sabuncu 2018): ``(1 - p[given] ** q) / q``.

    >>> GCE(q=1.0)(torch.zeros(1, 4), torch.tensor([0]))
    tensor(0.7500)
    """

    def __init__(
        self, q: float = 0.7, *, reduction: Reduction = "mean", weight: Any = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(reduction, weight, label_smoothing)
        self.q = check_fraction(check_positive(q, "q"), "q")

    def row_losses(self, batch: Batch) -> Tensor:
        return -torch.expm1(-self.q * cross_entropy(batch)) / self.q


class SCE(Criterion):
    """Symmetric cross-entropy (Wang et al. 2019): ``alpha * CE + beta * 4 * (1 - p[given])``.

    The second term is the reverse cross-entropy, with the paper's -4 in place of log 0.
    """

    def __init__(
        self,
        alpha: float = 0.1,
        beta: float = 1.0,
        *,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction, weight, label_smoothing)
        self.alpha, self.beta = check_positive(alpha, "alpha", zero=True), check_positive(beta, "beta", zero=True)

    def row_losses(self, batch: Batch) -> Tensor:
        plain = cross_entropy(batch)
        return self.alpha * plain - 4 * self.beta * torch.expm1(-plain)


class Bootstrap(Criterion):
    """Bootstrapping (Reed et al. 2015): cross-entropy to ``beta * given + (1 - beta) * prediction``.

    Args:
        beta: The given label's share. The paper has 0.95 for the soft form and 0.8 for the hard.
        hard: Use the predicted class, not the predicted probabilities.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: Class weights, as for `Criterion`.
        label_smoothing: As for `Criterion`.
    """

    def __init__(
        self,
        beta: float = 0.8,
        *,
        hard: bool = True,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction, weight, label_smoothing)
        self.beta, self.hard = check_fraction(beta, "beta"), hard

    def row_losses(self, batch: Batch) -> Tensor:
        log_probs = batch.logits.log_softmax(1)
        own = -log_probs.amax(1) if self.hard else -(log_probs.exp() * log_probs).sum(1)
        return self.beta * cross_entropy(batch) + (1 - self.beta) * own


class ELR(Criterion):
    """Early-learning regularisation (Liu et al. 2020): ``CE + strength * log(1 - <p, t>)``.

    ``t`` is a running mean of the row's past predictions, so calls need ``index=``. Outside training this is plain
    cross-entropy.

    Args:
        rows: The size of the training set.
        momentum: The share of ``t`` that survives a visit.
        strength: The regulariser's weight.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: Class weights, as for `Criterion`. A single number is taken as ``strength``.
        label_smoothing: As for `Criterion`.
    """

    takes_positions = False

    def __init__(
        self,
        rows: int,
        *,
        momentum: float = 0.7,
        strength: float = _ELR_STRENGTH,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        if isinstance(weight, Real):
            if strength != _ELR_STRENGTH:
                raise ValueError("A single number as weight= means the same as strength=. Pass only strength=.")
            strength, weight = float(weight), None
        super().__init__(reduction, weight, label_smoothing)
        self.rows, self.momentum = check_count(rows, "rows", 1), check_fraction(momentum, "momentum")
        self.strength = check_positive(strength, "strength", zero=True)
        self.history = RowTable(Storage(self.rows))

    def row_losses(self, batch: Batch) -> Tensor:
        if not batch.learning:
            return cross_entropy(batch)
        probs = batch.logits.softmax(1).clamp(1e-4, 1 - 1e-4)
        (index, seen), mine = gather_rows([read_index(batch, self.rows, "ELR"), probs.detach()])
        past = self.history.blend(index, seen / seen.sum(1, keepdim=True), 1 - self.momentum)
        return cross_entropy(batch) + self.strength * torch.log1p(-(past[mine] * probs).sum(1))

    def _migrate(self, old: State) -> State:
        return {"history.values": old.get("history", unset())}
