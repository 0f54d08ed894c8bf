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
from ..transition.anchors import surest_share
from ..transition.shrinkage import shrink
from .correction import ImportanceReweight
lazy from ..published.revision import PublishedRevision

_WINDOW = 2048
_ANCHOR_SHARE = 0.3
_BLOCK_ENTRIES = 2**20  # the matrix is revised in blocks of rows, since each step of that makes a copy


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
        weight: Class weights, as for `Criterion`.
        label_smoothing: As for `Criterion`.
    """

    saved = ("matrix", "start", "pairs", "recent", "revisions")
    hosted = ("matrix", "start", "pairs")

    def __init__(
        self,
        T: Any,
        *,
        prior_rows: float = 50.0,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(T, reduction=reduction, weight=weight, label_smoothing=label_smoothing)
        self.prior_rows = check_positive(prior_rows, "prior_rows")
        self.start, self.pairs = self.matrix.clone(), torch.zeros_like(self.matrix)
        self.recent = torch.zeros(0, 3)  # each row's highest probability, predicted class and given label
        self.revisions = 0

    @staticmethod
    def as_published(
        T: Any, *, warmup_steps: int = 0, lr: float = 5e-7, weight_decay: float = 1e-4, **options: Any
    ) -> PublishedRevision:
        """The objective of Xia et al., "Are Anchor Points Really Indispensable in Label-Noise Learning?".

        ``loss = -w * log p[given]``, where ``w = p[given] / (p (T + slack))[given]`` carries a gradient to the model
        and to the slack. The slack is unconstrained and can only gain by growing, so `transition` is no longer a
        transition matrix, and only a tiny ``lr`` holds it back. The paper trains the model at that rate too.

        Args:
            T: As for the plain constructor.
            warmup_steps: Training calls of `ImportanceReweight` at the start, the paper's stage before the revision.
            lr: The learning rate of the slack's Adam.
            weight_decay: That Adam's weight decay.
            **options: ``reduction``, ``weight`` and ``label_smoothing``.
        """
        return PublishedRevision(T, warmup_steps, lr, weight_decay, **options)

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
            rows = rows.nan_to_num(-1)  # marks a row that had no finite prediction
            self.recent = torch.cat([self.recent, rows])
            if len(self.recent) >= _WINDOW:
                self._revise()
        return losses

    def _revise(self) -> None:
        recent, classes = to_numpy(self.recent), len(self.start)
        best, predicted, given = recent[(recent >= 0).all(1)].T
        anchors = surest_share(predicted.astype(int), best, classes, _ANCHOR_SHARE)
        self.recent, self.revisions, self._cache = self.recent[:0].clone(), self.revisions + 1, None
        for block in np.array_split(np.arange(classes), classes**2 // _BLOCK_ENTRIES + 1):
            start, rows = self.start.numpy()[block], torch.from_numpy(block)
            counts = np.stack([np.bincount(given[anchors[c]].astype(int), minlength=classes) for c in block])
            # Early anchors come from a poor model, so a window's weight grows with the cube of its number.
            pairs = self.pairs.numpy()[block] * (1 - 1 / self.revisions) ** 3 + counts
            revised = shrink(pairs + self.prior_rows * start, start)
            # Anchors whose commonest label is neither their class nor the start's are the model's mistake, not noise.
            commonest = revised.argmax(1)
            sound = (commonest == block) | (commonest == start.argmax(1))
            self.pairs[rows] = torch.from_numpy(pairs)
            self.matrix[rows] = torch.from_numpy(np.where(sound[:, None], revised, start))

    def _migrate(self, old: State) -> State:
        kept = {name: old[name] for name in ("start", "pairs")}
        return {
            **super()._migrate(old),
            **kept,
            "recent": old["recent"].nan_to_num(-1),
            "revisions": old["revision_count"],
        }
