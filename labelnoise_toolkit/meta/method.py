"""What `SoftLabelBank` and `MetaLabelNet` ask of a method."""

from typing import Any

import torch
from torch import Tensor

from .._state import State, Stateful
from .values import Clock, Examples, Targets, Units


class Method(Stateful):
    """Base of the default `Relabeller` and of the thesis's two algorithms.

    Attributes:
        name: Recorded in saved state, so that one method's state is not loaded into another.
        runs_model: Whether it needs a batch's inputs.
        takes_positions: Whether an example may have a label at each of many positions.
    """

    name: str
    runs_model, takes_positions = True, False

    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        """Learn from a batch, and give its targets. During warm-up those must be the given labels."""
        raise NotImplementedError

    def check_classes(self, classes: int) -> None:
        """Raise ValueError, before anything is learned, if a setting was made for another number of classes."""

    def label_rows(self, index: Tensor, labels: Tensor, like: Tensor) -> Tensor:
        """For a bank: the soft labels of training rows, with the width, precision and device of ``like``."""
        raise NotImplementedError

    def label_inputs(self, inputs: Any, labels: Tensor | None) -> Tensor:
        """For a net: the soft labels of any inputs."""
        raise NotImplementedError

    def has_seen(self, index: Tensor) -> Tensor:
        """For a bank: which of these rows' labels have been assessed."""
        return torch.ones_like(index, dtype=torch.bool)

    def transition_matrix(self, classes: int) -> Tensor | None:
        return None

    def verified_noise_rate(self) -> float | None:
        """The share of wrong labels, if trusted rows that keep their given label show it."""
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def migrated(self, old: State) -> State:
        """The entries that a criterion's state of format 1 or 2 yields. The others start afresh."""
        raise NotImplementedError
