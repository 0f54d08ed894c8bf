"""Importance reweighting with a transition matrix that is revised during training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import check_positive, to_numpy
from .._batch import Batch
from .._criterion import Reduction
from .._distributed import gather_rows
from .._state import State
from ..transition.anchors import count_anchors, surest_share
from ..transition.shrinkage import shrink
from .correction import ImportanceReweight

_WINDOW = 2048
_ANCHOR_SHARE = 0.3


class TRevision(ImportanceReweight):
    """`ImportanceReweight` with ``T + slack``, where the slack is learned (after Xia et al. 2019).

    The published slack minimises the reweighted loss, where it stands only in a denominator: growing it always lowers
    the loss, whatever the noise is. Here it maximises the likelihood of the given labels of *anchors*, the 30% of
    each predicted class that the model is surest of, with the starting ``T`` as a Dirichlet prior. That has a closed
    form, is always a transition matrix, and corrects a start that is too clean as well as one that is too noisy.

    The matrix changes every 2,048 rows, after the loss is computed, so no row's loss depends on batch order.

    Args:
        T: The starting matrix. ``T[i, j]`` is P(given label j | true class i).
        prior_rows: How many anchors of each class the starting matrix is worth.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    saved = ("matrix", "start", "pairs", "recent", "revisions")

    def __init__(self, T: Any, *, prior_rows: float = 50.0, reduction: Reduction = "mean") -> None:
        super().__init__(T, reduction=reduction)
        self.prior_rows = check_positive(prior_rows, "prior_rows")
        self.start, self.pairs = self.matrix.clone(), torch.zeros_like(self.matrix)
        self.recent = torch.zeros(0, 3)  # each row's highest probability, predicted class and given label
        self.revisions = 0

    @property
    def slack(self) -> Tensor:
        """`transition` less the starting matrix. Its rows sum to 0."""
        return self.matrix - self.start

    def metrics(self) -> dict[str, float]:
        noise = 1 - self.matrix.diagonal().mean().item()
        return {**super().metrics(), "noise_rate": noise, "slack": self.slack.abs().sum(1).mean().item()}

    def row_losses(self, batch: Batch) -> Tensor:
        losses = super().row_losses(batch)
        if batch.learning:
            best, predicted = batch.logits.detach().softmax(1).max(1)
            (rows,), _ = gather_rows([torch.stack([best.float(), predicted.float(), batch.target.float()], 1)])
            self.recent = torch.cat([self.recent, rows])
            if len(self.recent) >= _WINDOW:
                self._revise()
        return losses

    def _revise(self) -> None:
        recent, start = to_numpy(self.recent), to_numpy(self.start)
        best, predicted, given = recent[(recent[:, 2] >= 0) & np.isfinite(recent[:, 0])].T
        anchors = surest_share(predicted.astype(int), best, len(start), _ANCHOR_SHARE)
        self.recent, self.revisions = self.recent[:0].clone(), self.revisions + 1
        # Early anchors come from a poor model, so a window's weight grows with the cube of its number.
        pairs = to_numpy(self.pairs) * (1 - 1 / self.revisions) ** 3 + count_anchors(anchors, given.astype(int))
        revised = shrink(pairs + self.prior_rows * start, start)
        # Anchors whose commonest label is neither their class nor the start's are the model's mistake, not noise.
        commonest = revised.argmax(1)
        sound = (commonest == np.arange(len(start))) | (commonest == start.argmax(1))
        self.pairs = torch.from_numpy(pairs).to(self.pairs)
        self.matrix = torch.from_numpy(np.where(sound[:, None], revised, start)).to(self.matrix)

    def _migrate(self, old: State) -> State:
        kept = {name: old[name] for name in ("start", "pairs", "recent")}
        return {**super()._migrate(old), **kept, "revisions": old["revision_count"]}
