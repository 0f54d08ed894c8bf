"""`SoftLabelBank`: a learned soft label for every training row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._arrays import UNLABELLED
from .._criterion import Batch, Reduction
from ..audit import Suspects, class_names, suspects_table
from .criterion import MetaCriterion
from .published import PublishedStep
from .relabel import Relabeller
from .sources import TableSource
from .table import LabelTable
from .trusted import TrustedSource


class SoftLabelBank(MetaCriterion):
    """Train on a soft label for each row, learned as training goes (after MSLG, Algan's thesis, chapter 5).

    Call it as ``criterion(model(x), y, inputs=x, index=i)``, with ``i`` from `IndexedDataset`.

    Args:
        model: The model that you train. It is never changed; a slow copy of its trainable weights is kept.
        trusted: Verified rows outside the training and validation sets, or None: a Dataset or DataLoader of ``(x, y)``,
            of ``(x, y, given)`` if they were drawn from the noisy pool, or of mappings with ``"labels"`` and perhaps
            ``"given"``. Inputs must be as the model takes them.
        labels: The given class number of every training row, in the dataset's order; -100 for none.
        warmup_steps: Training calls of plain cross-entropy at the start. A quarter of training is a good choice.
        head: The layer whose input is the feature vector, or its name. By default, the one that made the logits.
        bank_device: Where the bank lives. By default with the logits; ``"cpu"`` saves device memory.
        max_gib: The largest bank to accept. Above 4 GiB it is held in half precision.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    def __init__(
        self,
        model: nn.Module,
        trusted: TrustedSource | None,
        labels: Any,
        *,
        warmup_steps: int,
        head: str | nn.Module | None = None,
        bank_device: str | torch.device | None = None,
        max_gib: float = 8.0,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(model, trusted, warmup_steps, head, reduction)
        self._table = LabelTable(self._state, labels, max_gib, bank_device)
        self._method = Relabeller(self._state, self._encoder, self._trusted, self._table, self.warmup_steps)
        self._source: TableSource | None = None

    @classmethod
    def as_published(
        cls,
        model: nn.Module,
        trusted: TrustedSource,
        labels: Any,
        *,
        warmup_steps: int,
        alpha: float = 0.5,
        beta: float = 4000.0,
        K: float = 10.0,
        optimizer: torch.optim.Optimizer | None = None,
        **options: Any,
    ) -> "SoftLabelBank":
        """The thesis's Algorithm 2, with its CIFAR-10 settings. It is slow, and can collapse at other settings.

        Args:
            model: As for the plain constructor.
            trusted: As for the plain constructor, but required.
            labels: As for the plain constructor.
            warmup_steps: As for the plain constructor.
            alpha: The learning rate of the look-ahead's plain SGD step.
            beta: The learning rate of the label logits. A row's step is proportional to ``1 / (batch * classes)``.
            K: The starting logit of the given label.
            optimizer: Your SGD, Adam or AdamW, to look ahead with its settings and state in place of ``alpha``.
            **options: The plain constructor's other keywords.
        """
        criterion = cls(model, trusted, labels, warmup_steps=warmup_steps, **options)
        criterion._source = TableSource(criterion._table, beta, K)
        criterion._method = PublishedStep(
            criterion._reader.model, criterion._trusted, criterion._source, alpha, optimizer
        )
        return criterion

    @property
    def soft_labels(self) -> Tensor:
        """A copy of every row's class probabilities. A row not seen since warm-up has its given label."""
        return self._soft_labels(slice(None))

    def _soft_labels(self, rows: slice) -> Tensor:
        given = self._table.one_hot(self._classes or self._table.least_classes, rows)
        stored = self._state["bank"][rows] if "bank" in self._state else torch.zeros_like(given)
        stored = stored.to(torch.promote_types(stored.dtype, torch.float32))
        if self._source is not None:
            return (stored + self._source.start(self._state["labels"][rows].to(stored.device), stored)).softmax(1)
        return F.normalize(stored, p=1, dim=1).where(stored.sum(1, keepdim=True) > 0, given.to(stored))

    def suspects(self, *, classes: Any = None) -> Suspects:
        """Every labelled row, most suspect first. ``classes`` names the classes in the table."""
        if "bank" not in self._state:
            raise ValueError(f"Nothing is learned yet: train past the {self.warmup_steps} warm-up steps first.")
        names, labels = class_names(classes, self._classes), self._state["labels"].cpu()
        best, own, block = [], [], 2**22 // self._classes + 1
        for start in range(0, len(labels), block):  # the whole bank may not fit twice
            probs = self._soft_labels(slice(start, start + block)).cpu()
            best.append(probs.argmax(1))
            own.append(probs.gather(1, labels[start : start + block, None].clamp(min=0))[:, 0])
        rows = np.flatnonzero(labels.numpy() != UNLABELLED)
        given, suggested, support = (column.numpy()[rows] for column in (labels, torch.cat(best), torch.cat(own)))
        return suspects_table(rows, given, suggested, support, names)

    def _family(self) -> str:
        return "SoftLabelBank"

    def _check_batch(self, batch: Batch) -> None:
        batch.index = self._table.locate(batch)
        super()._check_batch(batch)

    def _check_setup(self, batch: Batch) -> None:
        self._table.check(batch.logits.shape[1])
        super()._check_setup(batch)

    def _home(self, key: str, device: torch.device) -> torch.device:
        return (self._table.device or device) if key == "bank" else super()._home(key, device)

    def _check_saved(self, state: dict[str, Tensor]) -> None:
        saved, own = state["labels"].cpu(), self._state["labels"].cpu()
        if not torch.equal(saved, own):
            raise ValueError(
                f"The state was learned on other labels ({len(saved):,} rows there, {len(own):,} here). "
                "Build the criterion from the same rows in the same order."
            )
        super()._check_saved(state)
