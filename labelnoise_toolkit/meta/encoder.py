"""Features from earlier weights of the model."""

import math
from typing import Any

import torch
from torch import Tensor

from .._criterion import Batch
from .._distributed import from_first_rank
from .._models import borrowed, is_sharded
from .features import FeatureReader


class SlowEncoder:
    """Runs the model on a copy of its weights, taken when warm-up ends, that trails them from each refresh on.

    Labels computed from the live features feed back on those features and oscillate.
    Frozen weights are not copied. Sharded ones cannot be swapped, so under FSDP the live weights serve.
    """

    def __init__(self, state: dict[str, Tensor], reader: FeatureReader) -> None:
        self.state, self.reader, self.model = state, reader, reader.model

    def _tensors(self) -> dict[str, Tensor]:
        return {f"encoder.{k}": v for k, v in (*self.model.named_parameters(), *self.model.named_buffers())}

    def check_saved(self, state: dict[str, Tensor]) -> None:
        shapes = {key: value.shape for key, value in self._tensors().items()}
        for key, value in state.items():
            if key.startswith("encoder.") and shapes.get(key) != value.shape:
                raise ValueError(f"The saved {key} does not fit this model. Use the model that it was saved with.")

    def read(self, batch: Batch) -> list[Tensor]:
        if "encoder_count" not in self.state:
            self._start()
        return self.compute(batch.inputs)[0]

    def _start(self) -> None:
        self.state["encoder_count"] = torch.tensor(0)
        if is_sharded(self.model):
            return
        modules = self.model.modules()
        # A buffer that is not saved is a cache, which may change its shape.
        caches = {module._buffers.get(name) for module in modules for name in module._non_persistent_buffers_set}
        for key, value in self._tensors().items():
            if value.requires_grad or not (isinstance(value, torch.nn.Parameter) or value in caches):
                half = value.is_floating_point() and value.element_size() < 4
                self.state[key] = from_first_rank(value.detach().float() if half else value.detach().clone())

    def compute(self, inputs: Any) -> tuple[list[Tensor], Tensor]:
        stand_ins = {value: self.state[key].to(value) for key, value in self._tensors().items() if key in self.state}
        with borrowed(self.model, stand_ins):
            return self.reader.compute(inputs)

    def refresh(self, step: int, lag: float) -> None:
        """Catch up so as to trail by about the share ``lag`` of the training so far, and by 2,000 steps at most."""
        last = int(self.state.get("refreshed_count", step))
        share = 1 - min(((last + 1) / (step + 1)) ** (1 / lag - 1), math.exp((last - step) / 2000))
        self.state["refreshed_count"] = torch.tensor(step)
        for key, value in self._tensors().items():
            if key in self.state and value.is_floating_point():
                old = self.state[key]
                new = from_first_rank(old.lerp(value.detach().to(old), share))
                self.state[key] = new.where(new.isfinite(), old)
