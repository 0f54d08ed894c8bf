"""Losses corrected by a known transition matrix."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._batch import Batch
from .._criterion import Criterion, Reduction
from .._devices import send
from .._state import State
from ..transition.matrix import check_transition


class TransitionCriterion(Criterion):
    """A criterion that reads one column of ``T`` a row, so a call costs O(batch x classes).

    ``T`` stays on the host in float64, which some devices lack. Its logarithm goes to the logits, in their precision.
    """

    saved: ClassVar[tuple[str, ...]] = ("matrix",)
    hosted: ClassVar[tuple[str, ...]] = ("matrix",)

    def __init__(
        self, T: Any, *, reduction: Reduction = "mean", weight: Any = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(reduction, weight, label_smoothing)
        matrix = torch.from_numpy(check_transition(T))
        self._classes = len(matrix)
        self.matrix = matrix
        self._cache: Tensor | None = None

    @property
    def transition(self) -> Tensor:
        """A copy of the matrix in use: entry ``[i, j]`` is P(given label j | true class i)."""
        return self.matrix.clone()

    def _class_source(self) -> str:
        return "T"

    def _migrate(self, old: State) -> State:
        return {"matrix": old["transition"]}

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._cache = None

    def _log_columns(self, given: Tensor, like: Tensor) -> Tensor:
        """``log T[:, given]`` for each row."""
        if self._cache is None or (self._cache.device, self._cache.dtype) != (like.device, like.dtype):
            with torch.inference_mode(False):
                columns = self.matrix.T.to(like.dtype, copy=True, memory_format=torch.contiguous_format)
                # A label that T calls impossible says nothing about the class: a flat column gives it no gradient.
                self._cache = send(columns.add_(columns.sum(1, keepdim=True) == 0).log_(), like)
        return self._cache.index_select(0, given)

    def _noisy_log_prob(self, log_probs: Tensor, given: Tensor) -> Tensor:
        return through_noise(log_probs, self._log_columns(given, log_probs))


def through_noise(log_probs: Tensor, log_columns: Tensor) -> Tensor:
    """``log (p T)[given]`` for each row."""
    return (log_probs + log_columns).clamp(min=torch.finfo(log_probs.dtype).min).logsumexp(1)


class ForwardCorrection(TransitionCriterion):
    """The likelihood of the given label after the model's prediction passes through the noise (Patrini et al. 2017).

    ``loss = -log sum_c softmax(logits)[c] * T[c, given]``

    Args:
        T: ``T[i, j]`` is P(given label j | true class i).
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: Class weights, as for `Criterion`.
        label_smoothing: As for `Criterion`.

    >>> criterion = ForwardCorrection([[0.8, 0.2], [0.4, 0.6]])
    >>> round(criterion(torch.zeros(1, 2), torch.tensor([0])).neg().exp().item(), 4)
    0.6
    """

    def row_losses(self, batch: Batch) -> Tensor:
        return -self._noisy_log_prob(batch.logits.log_softmax(1), batch.target.clamp(min=0))


class ImportanceReweight(TransitionCriterion):
    """Cross-entropy, weighted by how much likelier the given label is without the noise than with it.

    ``loss = -w * log p[given]``, where ``w = p[given] / (p T)[given]`` carries no gradient.

    The weight is at most ``1 / T[given, given]``. It is capped at 10,000, which matters only if that entry is smaller
    than 1e-4.

    Args:
        T: ``T[i, j]`` is P(given label j | true class i).
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: Class weights, as for `Criterion`.
        label_smoothing: As for `Criterion`.

    >>> criterion = ImportanceReweight([[0.8, 0.2], [0.4, 0.6]])
    >>> round(criterion(torch.zeros(1, 2), torch.tensor([0])).item(), 4)  # 0.5 / 0.6 * log 2
    0.5776
    """

    def row_losses(self, batch: Batch) -> Tensor:
        given, log_probs = batch.target.clamp(min=0), batch.logits.log_softmax(1)
        own = log_probs.gather(1, given[:, None]).squeeze(1)
        with torch.no_grad():
            weight = (own - self._noisy_log_prob(log_probs, given)).exp_().clamp_(max=1e4)
        return -weight * own
