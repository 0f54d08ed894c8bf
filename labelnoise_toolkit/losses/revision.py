"""Importance reweighting with a transition matrix that is revised during training."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import check_positive
from .._criterion import Batch, Reduction
from .._distributed import gather_rows
from .._ranks import confidence_ranks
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

    def __init__(self, T: Any, *, prior_rows: float = 50.0, reduction: Reduction = "mean") -> None:
        super().__init__(T, reduction=reduction)
        self.prior_rows = check_positive(prior_rows, "prior_rows")
        start = self._state["transition"]
        self._state.update(start=start, pairs=torch.zeros_like(start), recent=torch.zeros(0, 3))
        self._state["revision_count"] = torch.tensor(0)

    @property
    def slack(self) -> Tensor:
        """`transition` less the starting matrix. Its rows sum to 0."""
        return self._state["transition"] - self._state["start"]

    def metrics(self) -> dict[str, float]:
        noise = 1 - self._state["transition"].diagonal().mean().item()
        return {**super().metrics(), "noise_rate": noise, "slack": self.slack.abs().sum(1).mean().item()}

    def _losses(self, batch: Batch) -> tuple[Tensor, bool]:
        result = super()._losses(batch)
        if batch.learning:
            best, predicted = batch.logits.detach().softmax(1).max(1)
            (rows,), _ = gather_rows([torch.stack([best.float(), predicted.float(), batch.target.float()], 1)])
            self._state["recent"] = torch.cat([self._state["recent"], rows])
            if len(self._state["recent"]) >= _WINDOW:
                self._revise()
        return result

    def _revise(self) -> None:
        state = self._state
        best, predicted, given = state["recent"].unbind(1)
        usable = (given >= 0) & best.isfinite()
        predicted = predicted.long().where(usable, self._classes)  # a class of their own, which is not counted
        anchors = usable & (confidence_ranks(predicted, best) < _ANCHOR_SHARE)
        count = int(state["revision_count"]) + 1
        # Early anchors come from a poor model, so a window's weight grows with the cube of its number.
        pairs = state["pairs"] * (1 - 1 / count) ** 3
        cells = predicted.clamp(max=self._classes - 1), given.long().clamp(min=0)
        pairs.index_put_(cells, anchors.to(pairs), accumulate=True)
        posterior = pairs + self.prior_rows * state["start"]
        rows = posterior.sum(1, keepdim=True)
        slack = posterior / rows - state["start"]
        # The James-Stein rule drops the part of the slack that sampling error explains, so a good start survives.
        chance = (1 - (posterior / rows).square().sum(1, keepdim=True)) * pairs.sum(1, keepdim=True) / rows.square()
        kept = (1 - chance / slack.square().sum(1, keepdim=True).clamp(min=1e-12)).clamp(0, 1)
        revised = state["start"] * (1 - kept) + kept * posterior / rows
        # Anchors whose commonest label is neither their class nor the start's are the model's mistake, not noise.
        commonest = revised.argmax(1)
        sound = (commonest == torch.arange(len(pairs), device=pairs.device)) | (commonest == state["start"].argmax(1))
        state.update(pairs=pairs, recent=state["recent"][:0].clone(), revision_count=torch.tensor(count))
        state["transition"] = revised.where(sound[:, None], state["start"])
