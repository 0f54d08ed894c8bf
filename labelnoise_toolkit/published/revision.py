"""T-Revision with the objective of Xia et al. (2019)."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import check_count, check_positive
from .._batch import Batch
from .._distributed import gather_rows
from .._rows import merge_repeats
from .._state import is_set, unset
from ..losses.correction import ImportanceReweight, through_noise
from ..meta.adam import adam_step


class PublishedRevision(ImportanceReweight):
    """What `TRevision.as_published` returns. Each call takes one Adam step on the slack, after the loss is computed.

    Every row of a batch sees ``T + slack``, as in the paper. The authors' code adds the slack again for each row.
    """

    saved = ("matrix", "change", "mean", "square", "steps")

    def __init__(self, T: Any, warmup_steps: int, lr: float, weight_decay: float, **options: Any) -> None:
        super().__init__(T, **options)
        self.warmup_steps = check_count(warmup_steps, "warmup_steps")
        self.lr, self.weight_decay = check_positive(lr, "lr"), check_positive(weight_decay, "weight_decay", zero=True)
        # ``change`` is the slack transposed, with a row for each given label.
        self.change, self.mean, self.square, self.steps = unset(), unset(), unset(), unset()

    @property
    def slack(self) -> Tensor:
        """`transition` less the starting matrix."""
        return self.change.T.cpu().double().clone() if is_set(self.change) else torch.zeros_like(self.matrix)

    @property
    def transition(self) -> Tensor:
        """``T + slack``. Its rows come to sum to more than 1."""
        return self.matrix + self.slack

    def metrics(self) -> dict[str, float]:
        return {**super().metrics(), "slack": self.slack.abs().sum(1).mean().item()}

    def row_losses(self, batch: Batch) -> Tensor:
        if batch.learning and not is_set(self.change):
            self.change, self.mean, self.square = (batch.logits.new_zeros(self.matrix.shape) for _ in range(3))
            self.steps = batch.logits.new_zeros(())
        if self.step < self.warmup_steps:
            return super().row_losses(batch)
        given, log_probs = batch.target.clamp(min=0), batch.logits.log_softmax(1)
        columns = self._log_columns(given, log_probs)
        if is_set(self.change):
            columns = (columns.exp() + self.change.index_select(0, given).to(columns)).clamp(min=0).log()
        own, noisy = log_probs.gather(1, given[:, None]).squeeze(1), through_noise(log_probs, columns)
        losses = -(own - noisy).exp() * own
        if batch.learning:
            with torch.no_grad():
                slopes = -losses[:, None] * (log_probs - noisy[:, None]).exp()
                self._descend(slopes, given, self._weighting.of_rows(batch))
        return losses

    def _descend(self, slopes: Tensor, given: Tensor, weights: Tensor) -> None:
        """Step on the mean loss. ``slopes`` are each row's derivatives by the slack's column for its label."""
        (slopes, given, weights), _ = gather_rows([slopes, given, weights])
        total = weights.sum()
        shares = (1 - self._weighting.smoothing) * weights / total.where(total > 0, 1)
        columns = merge_repeats(given, shares[:, None] * slopes, total=True).to(self.change)
        gradient = torch.zeros_like(self.change).index_copy_(0, given, columns)
        state = self.change, self.mean, self.square, self.steps
        self.change, self.mean, self.square, self.steps = adam_step(state, gradient, self.lr, self.weight_decay)

    def _kind(self) -> str:
        return "TRevision (as published)"
