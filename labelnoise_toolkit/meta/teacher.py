"""The model with averaged weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .._compat import borrowed, is_sharded, saved_buffers
from .._distributed import from_first_rank, world_size
from .._state import State, Stateful
from .features import FeatureReader, Reading

_UPDATE_PERIOD = 4  # steps
_LONGEST_LAG = 2000  # steps; weights from much further apart do not average into a working model


def surviving_share(then: Any, now: int, lag: float) -> Any:
    """The weight that an average made at step ``then`` keeps at ``now``, to trail by the share ``lag`` of all steps.

    >>> surviving_share(50, 100, lag=0.25)
    0.125
    """
    return (then / now) ** (1 / lag - 1)


class Teacher(Stateful):
    """Runs the user's model on a running average of its weights (a "mean teacher"), in eval mode.

    Frozen weights are not copied. Sharded ones cannot be swapped, so under FSDP the live weights serve.
    """

    saved = ("weights", "updated")

    def __init__(self, reader: FeatureReader) -> None:
        super().__init__()
        self.reader = reader  # not a module, so the user's model is no child of the criterion
        self.weights: State = {}
        self.updated = 0  # the step of the last update, counted from 1

    def read(self, inputs: Any) -> Reading:
        live = self._live() if self.weights else {}
        with borrowed(self.reader.model, {live[name]: value.to(live[name]) for name, value in self.weights.items()}):
            return self.reader.read(inputs)

    def start(self, step: int) -> None:
        """Copy the weights, unless that has been done."""
        if self.updated:
            return
        self.updated = step + 1
        if not is_sharded(self.reader.model):
            frozen = {name for name, weight in self.reader.model.named_parameters() if not weight.requires_grad}
            for name, value in self._live().items():
                if name not in frozen:
                    copy = value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
                    self.weights[name] = from_first_rank(copy)

    def follow(self, step: int, lag: float) -> None:
        self.start(step)
        if step + 1 - self.updated < _UPDATE_PERIOD or not self.weights:
            return
        kept = min(surviving_share(self.updated, step + 1, lag), math.exp((self.updated - step - 1) / _LONGEST_LAG))
        live = self._live()
        if world_size() > 1:  # each process has its own BatchNorm statistics
            buffers = self.weights.keys() & saved_buffers(self.reader.model)
            live |= {name: from_first_rank(live[name].clone()) for name in sorted(buffers)}
        averages = list(self.weights.values())
        get_ema_multi_avg_fn(kept)(averages, [live[name].to(old) for name, old in self.weights.items()], None)
        self.updated = step + 1

    def check_saved(self, state: State) -> None:
        shapes = {f"weights.{name}": value.shape for name, value in self._live().items()}
        for key, value in state.items():
            if key != "updated" and shapes.get(key) != value.shape:
                raise ValueError(f"The saved {key} does not fit this model. Use the model that it was saved with.")

    def _live(self) -> dict[str, Tensor]:
        tensors = {**dict(self.reader.model.named_parameters()), **saved_buffers(self.reader.model)}
        return {name: value for name, value in tensors.items() if value.is_floating_point()}
