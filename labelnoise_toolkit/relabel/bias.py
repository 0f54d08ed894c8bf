"""Find out whether given labels pull the model away from the truth."""

import torch
from torch import Tensor

from .._state import Stateful

_KEPT = 0.5  # the weight that earlier periods' rows keep at each refit


class LabelBias(Stateful):
    """Labels that are wrong the same way on similar inputs, as a rule's or a model's are, teach the model their fault.

    Then the trusted rows' evidence improves the model's prediction of true classes, but worsens its prediction of
    held-out given labels. With clean labels or class-conditional noise, what helps with one helps with the other. The
    bias is the smaller of the two changes in log loss, each less ``significance`` standard errors, and
    `label_weight` is ``max(1 - sum of the biases so far / scale, 0)``. It must be able to reach 0: training on the
    trusted rows soon hides the bias, while the labels still pull. The gate opens as far as it has fallen, and the pool
    takes it for the label's weight if trusted rows cannot fit one.
    """

    saved = ("sums", "gain", "label_weight")

    def __init__(self, scale: float, significance: float) -> None:
        super().__init__()
        self.scale, self.significance = scale, significance
        self.sums = torch.zeros(3, dtype=torch.float32)  # of held-out rows, their losses, and those squared
        self.gain = torch.zeros((), dtype=torch.float32)  # on true classes, of the evidence now in use
        self.label_weight = torch.ones((), dtype=torch.float32)

    def observe(self, alone: Tensor, pooled: Tensor, log_likelihood: Tensor, held_out: Tensor) -> None:
        """Take a batch's class scores without and with the evidence."""
        before, after = ((scores.log_softmax(1) + log_likelihood).logsumexp(1) for scores in (alone, pooled))
        losses = (before - after) * held_out
        self.sums = self.sums + torch.stack([held_out.sum().to(losses), losses.sum(), losses @ losses]).to(self.sums)

    def update(self, next_gain: Tensor) -> None:
        """Judge the evidence that was in use, and note a lower bound on the gain of that which replaces it."""
        rows, total, squares = self.sums
        bias = ((total - self.significance * squares.sqrt()) / rows.clamp(min=1)).minimum(self.gain)
        self.label_weight = (self.label_weight - bias.clamp(min=0) / self.scale).clamp(min=0)
        self.sums, self.gain = _KEPT * self.sums, next_gain.to(self.gain).nan_to_num()
