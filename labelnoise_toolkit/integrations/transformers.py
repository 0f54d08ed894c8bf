"""Hugging Face's Trainer with one of the toolkit's criteria."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from .._criterion import Criterion
from ..data import model_inputs

_STATE_FILE = "criterion.pt"


class NoisyLabelTrainer(Trainer):
    """A ``Trainer`` that trains with ``criterion``, saves it in checkpoints, and evaluates with cross-entropy.

    Takes ``Trainer``'s arguments and the keyword ``criterion``. For `SoftLabelBank` or `ELR`, wrap the training set
    in `IndexedDataset` or give it an ``"index"`` column. A criterion's ``warmup_steps`` counts batches on one
    process, not optimizer steps.
    """

    loss_is_scaled_for_ga = False

    def __init__(self, *args: Any, criterion: Criterion, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.model_init is not None or self.compute_loss_func is not None or self.label_smoother is not None:
            raise ValueError(
                "NoisyLabelTrainer takes its loss from the criterion, which is tied to one model. "
                "Leave out model_init, compute_loss_func and label_smoothing_factor."
            )
        self.criterion = criterion
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        arguments, labels = model_inputs(inputs), inputs["labels"]
        outputs = model(**arguments)
        if model.training:
            loss = self.criterion(outputs, labels, inputs=arguments, index=inputs.get("index"))
        else:
            loss = nn.functional.cross_entropy(outputs["logits"], labels)
        return (loss, outputs) if return_outputs else loss

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list({*self._signature_columns, "index"})

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {key: value for key, value in inputs.items() if key != "index"}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.criterion.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            path = Path(checkpoint, _STATE_FILE)
            if not path.exists():
                raise ValueError(f"{path} is missing. Resume from a full checkpoint that NoisyLabelTrainer wrote.")
            self.criterion.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        super()._load_optimizer_and_scheduler(checkpoint)
