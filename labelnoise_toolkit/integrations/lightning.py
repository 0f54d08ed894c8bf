"""A LightningModule around a model and one of the toolkit's criteria."""

from collections.abc import Callable
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn

from .._arrays import UNLABELLED
from .._batch import read_pair
from .._criterion import Criterion
from .._models import call_as_is
from ..data import split_batch


class NoisyLabelModule(LightningModule):
    """Trains ``model`` with ``criterion`` under automatic optimization. The criterion is saved in checkpoints.

    Batches are ``(x, y)``, ``(x, y, index)`` or mappings. Validation and test log plain cross-entropy and accuracy.

    Args:
        model: The classifier.
        criterion: Any of the toolkit's criteria, built on that model.
        optimizer: Maps the model's parameters to anything that ``configure_optimizers`` may return.
    """

    def __init__(self, model: nn.Module, criterion: Criterion, optimizer: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.criterion, self._make_optimizer = model, criterion, optimizer

    def forward(self, inputs: Any) -> Tensor:
        return call_as_is(self.model, inputs)

    def configure_optimizers(self) -> Any:
        return self._make_optimizer(self.model.parameters())

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, target, index = split_batch(batch)
        loss = self.criterion(self(inputs), target, inputs=inputs, index=index)
        self.log("train_loss", loss, batch_size=len(target))
        return loss

    def on_train_epoch_end(self) -> None:
        self.log_dict({f"criterion_{name}": value for name, value in self.criterion.metrics().items()})

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def _evaluate(self, batch: Any, stage: str) -> None:
        inputs, target, _ = split_batch(batch)
        logits, target, _ = read_pair(self(inputs), target, self.criterion._layout)
        target = target.long()
        labelled = int((target != UNLABELLED).sum())
        loss = nn.functional.cross_entropy(logits.float(), target, reduction="sum")
        totals = {f"{stage}_loss": loss, f"{stage}_accuracy": (logits.argmax(1) == target).sum()}
        figures = {name: total / max(labelled, 1) for name, total in totals.items()}
        self.log_dict(figures, batch_size=labelled, sync_dist=True)
