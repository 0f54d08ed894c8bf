"""Hugging Face's Trainer with one of the toolkit's criteria."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from .._batch import read_pair
from .._criterion import Criterion
from .._models import logits_of
from ..data import model_inputs

_STATE_FILE = "criterion.pt"
_RENAMED = ("label", "label_ids")  # transformers' collators call these "labels"


class NoisyLabelTrainer(Trainer):
    """A ``Trainer`` that trains with ``criterion``, saves it in checkpoints, and evaluates with cross-entropy.

    Takes ``Trainer``'s arguments and the keyword ``criterion``. For `SoftLabelBank` or `ELR`, wrap the training set
    in `IndexedDataset` or give it an ``"index"`` column. A criterion's ``warmup_steps`` counts batches on one
    process, not optimizer steps.

    The labels are the column in ``label_names``, or ``"labels"``. The model is not given them, and need not take them.
    """

    loss_is_scaled_for_ga = False

    def __init__(self, *args: Any, criterion: Criterion, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.model_init is not None or self.compute_loss_func is not None or self.label_smoother is not None:
            raise ValueError(
                "NoisyLabelTrainer takes its loss from the criterion, which is tied to one model. Leave out "
                "model_init, compute_loss_func and label_smoothing_factor; pass label_smoothing= to the criterion."
            )
        if len(self.args.label_names or ()) > 1:
            raise ValueError(
                f"label_names is {self.args.label_names}, but a criterion takes one column. Name that one."
            )
        names = list(self.label_names)
        self.label_names: list[str] = names if len(names) == 1 and names[0] not in _RENAMED else ["labels"]
        self.criterion = criterion
        self.model_accepts_loss_kwargs = False

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **unused: Any
    ) -> Any:
        (name,) = self.label_names
        if name not in inputs:
            raise ValueError(f"The batch has no {name!r}, only {list(inputs)}. Name the labels' column in label_names.")
        arguments = {key: value for key, value in model_inputs(inputs).items() if key != name}
        outputs = model(**arguments)
        logits = logits_of(outputs)
        if model.training:
            loss = self.criterion(logits, inputs[name], inputs=arguments, index=inputs.get("index"))
        else:
            scores, target, _ = read_pair(logits, inputs[name], self.criterion._layout)
            loss = nn.functional.cross_entropy(scores, target.long())
        # Trainer would drop the first item of anything but a mapping, as the loss.
        return (loss, outputs if isinstance(outputs, Mapping) else {"logits": logits}) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update({f"criterion_{name}": value for name, value in self.criterion.metrics().items()})
        super().log(logs, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list({*self._signature_columns, "index"})

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {key: value for key, value in inputs.items() if key != "index"}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call=_internal_call)
        if _internal_call and output_dir is not None and self.args.should_save:  # a checkpoint, not a final export
            torch.save(self.criterion.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._load_criterion(checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if Path(self.state.best_model_checkpoint).is_dir():  # else Trainer warns, and keeps the last model
            self._load_criterion(self.state.best_model_checkpoint)

    def _load_criterion(self, checkpoint: str) -> None:
        path = Path(checkpoint, _STATE_FILE)
        if not path.exists():
            raise ValueError(f"{path} is missing. Resume from a full checkpoint that NoisyLabelTrainer wrote.")
        self.criterion.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
