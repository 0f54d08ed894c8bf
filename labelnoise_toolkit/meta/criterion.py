"""What the two meta criteria share: the warm-up, the checks before it, and the hand-over to a method."""

import warnings
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._arrays import check_count
from .._criterion import Batch, Criterion, Reduction, cross_entropy
from .._models import to_model, unwrap
from .dials import set_dials
from .encoder import SlowEncoder
from .features import FeatureReader
from .trusted import TrustedSet, TrustedSource


class Method(Protocol):
    """Training after warm-up: the default `Relabeller`, or the thesis's algorithm."""

    name: str

    def losses(self, batch: Batch, step: int) -> Tensor | None:
        """Learn from the batch and give each row's loss; None if there is nothing to go on yet."""

    def label(self, inputs: Any, given: Tensor | None) -> Tensor:
        """Soft labels for any inputs, learning nothing."""

    def metrics(self) -> dict[str, float]: ...


class MetaCriterion(Criterion):
    """Plain cross-entropy for ``warmup_steps`` training calls, in eval mode and under ``no_grad``; else a method."""

    _method: Method

    def __init__(
        self,
        model: nn.Module,
        trusted: TrustedSource | None,
        warmup_steps: int,
        head: str | nn.Module | None,
        reduction: Reduction,
    ) -> None:
        super().__init__(reduction)
        self.warmup_steps = check_count(warmup_steps, "warmup_steps")
        self._trusted = None if trusted is None else TrustedSet(trusted)
        self._reader = FeatureReader(unwrap(model), head)  # not a Module, so the model is not a child
        self._encoder = SlowEncoder(self._state, self._reader)
        self._state["trusted_count"] = torch.tensor(len(self._trusted or ()))
        self._ready = False

    def metrics(self) -> dict[str, float]:
        return {**super().metrics(), "warming_up": float(self.step < self.warmup_steps), **self._method.metrics()}

    def _losses(self, batch: Batch) -> tuple[Tensor, bool]:
        if batch.learning and not self._reader.model.training:
            batch.learning, plain = False, cross_entropy(batch)
            if plain.requires_grad:
                plain.register_hook(_warn_of_training_in_eval_mode)
            return plain, False
        if batch.learning:
            self._check_batch(batch)
            self._reader.autocast = batch.autocast
            if not self._ready:
                self._check_setup(batch)
            losses = self._method.losses(batch, self.step) if self.step >= self.warmup_steps else None
            if losses is not None:
                return losses, True
        return cross_entropy(batch), False

    def _check_batch(self, batch: Batch) -> None:
        if batch.inputs is None:
            raise ValueError(f"{type(self).__name__} needs what the model was called with. Pass inputs=x.")

    def _check_setup(self, batch: Batch) -> None:
        """Fail on the first call, not after the warm-up, if the trusted rows do not suit the model."""
        self._reader.compute(batch.inputs)
        if self._trusted is not None:
            batches = self._trusted.batches(0, 1024, max(len(batch.target), 32), batch.logits.shape[1])
            first = next(batches)
            for _ in batches:
                pass
            try:
                self._reader.compute(to_model(first.inputs, self._reader.model))
            except (RuntimeError, TypeError) as error:
                raise ValueError(
                    f"The model cannot run on the trusted rows ({error}). Give them the form of the training inputs."
                ) from error
        self._ready = True

    def _kind(self) -> str:
        return f"{self._family()} ({self._method.name})"

    def _family(self) -> str:
        raise NotImplementedError

    def _check_saved(self, state: dict[str, Tensor]) -> None:
        saved, own = int(state["trusted_count"]), int(self._state["trusted_count"])
        if saved != own:
            raise ValueError(f"The state was learned with {saved} trusted rows, not {own}. Pass the same trusted set.")
        self._encoder.check_saved(state)

    def _migrate(self, state: dict[str, Tensor], version: int) -> None:
        if version == 1 and "dials" in state:  # it has fewer dials, and they follow from the rest
            del state["noisy.accuracy"]
            set_dials(state, len(state["dials"]) - 1)


def _warn_of_training_in_eval_mode(_: Tensor) -> None:
    warnings.warn("The model is in eval mode, so the loss is plain cross-entropy. Call model.train().", stacklevel=2)
