"""The model with averaged weights."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .._compat import borrowed, frozen_buffers, is_sharded, plain_name, saved_buffers
from .._distributed import from_first_rank, world_size
from .._state import State, Stateful, is_set, unset
from .features import FeatureReader, Reading

_UPDATE_PERIOD = 4  # steps
_LONGEST_LAG = 2000  # steps; weights from much further apart do not average into a working model
_LARGE = 2**16  # entries; a matrix this large in a buffer is a frozen weight or a table, not a running statistic


def surviving_share(then: Any, now: int, lag: float) -> Any:
    """The weight that an average made at step ``then`` keeps at ``now``, to trail by the share ``lag`` of all steps.

    >>> surviving_share(50, 100, lag=0.25)
    0.125
    """
    return (then / now) ** (1 / lag - 1)


class Teacher(Stateful):
    """Runs the user's model on a running average of its weights (a "mean teacher"), in eval mode.

    Frozen weights are not copied, even if they are buffers. Sharded ones cannot be swapped, so under FSDP the live
    weights serve.
    """

    saved = ("weights", "updated")

    def __init__(self, reader: FeatureReader) -> None:
        super().__init__()
        self.reader = reader  # not a module, so the user's model is no child of the criterion
        self.weights: State = {}
        self.updated = 0  # the step of the last update, counted from 1

    def read(self, inputs: Any) -> Reading:
        with self.worn({}):
            return self.reader.read(inputs)

    def worn(self, changed: State) -> AbstractContextManager[None]:
        """A block in which the model has the averaged weights, but for those that are ``changed``."""
        live = self._live() if self.weights else {}
        stand_ins = {buffer: buffer for buffer in self._large_buffers()}
        stand_ins |= {live[name]: value.to(live[name]) for name, value in (self.weights | changed).items()}
        return borrowed(self.reader.model, stand_ins)

    def trainable(self) -> State:
        """The model's own parameters that are averaged, in its order."""
        parameters = ((plain_name(name), weight) for name, weight in self.reader.model.named_parameters())
        return {name: weight for name, weight in parameters if name in self.weights}

    def start(self, step: int) -> None:
        """Copy the weights, unless that has been done."""
        if self.updated:
            return
        self.updated = step + 1
        for name, value in self._changing().items():
            copy = value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
            copy = from_first_rank(copy)
            if isinstance(value, nn.Parameter) or copy.isfinite().all():  # a mask's infinities would average to NaN
                self.weights[name] = copy

    def follow(self, step: int, lag: float) -> None:
        self.start(step)
        if step + 1 - self.updated < _UPDATE_PERIOD or not self.weights:
            return
        kept = min(surviving_share(self.updated, step + 1, lag), math.exp((self.updated - step - 1) / _LONGEST_LAG))
        live = self._live()
        if world_size() > 1:  # each process has its own BatchNorm statistics
            buffers = self.weights.keys() & set(map(plain_name, saved_buffers(self.reader.model)))
            live |= {name: from_first_rank(live[name].clone()) for name in sorted(buffers)}
        averages = list(self.weights.values())
        get_ema_multi_avg_fn(kept)(averages, [live[name].to(old) for name, old in self.weights.items()], None)
        self.updated = step + 1

    def check_saved(self, state: State) -> None:
        live = {f"weights.{name}": value for name, value in self._live().items()}
        for key, value in state.items():
            own = live.get(plain_name(key), unset())
            if key != "updated" and is_set(value) and not nn.parameter.is_lazy(own) and own.shape != value.shape:
                raise ValueError(f"The saved {key} does not fit this model. Use the model that it was saved with.")

    def entries(self) -> State:
        """Weights that have yet to be copied are named too: torch.distributed.checkpoint loads only what is named."""
        return {f"weights.{name}": unset() for name in self._changing()} | super().entries()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.weights = {plain_name(name): value for name, value in self.weights.items() if is_set(value)}

    def _changing(self) -> dict[str, Tensor]:
        """What is worth averaging, and can be."""
        model = self.reader.model
        if is_sharded(model):
            return {}
        frozen = {weight for weight in model.parameters() if not weight.requires_grad}
        constant = frozen_buffers(model).union(frozen, self._large_buffers())
        return {name: value for name, value in self._live().items() if value not in constant}

    def _large_buffers(self) -> list[Tensor]:
        buffers = (buffer for buffer in self.reader.model.buffers() if not nn.parameter.is_lazy(buffer))
        return [buffer for buffer in buffers if buffer.dim() > 1 and buffer.numel() >= _LARGE]

    def _live(self) -> dict[str, Tensor]:
        tensors = {**dict(self.reader.model.named_parameters()), **saved_buffers(self.reader.model)}
        return {plain_name(name): value for name, value in tensors.items() if value.is_floating_point()}
