"""What the three tasks have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn


class Labelled(NamedTuple):
    """Inputs, with their true and their given labels. -100 is padding."""

    x: Tensor
    true: Tensor
    given: Tensor

    def rows(self, index: Tensor | slice) -> Labelled:
        return Labelled(*(column[index] for column in self))


@dataclass(frozen=True)
class Task:
    """``score`` takes the test rows' logits, with any classes last, and their true labels."""

    train: Labelled
    trusted: Labelled
    test: Labelled
    build: Callable[[], nn.Module]
    score: Callable[[Tensor, Tensor], float]
    epochs: int
    batch: int
    lr: float
    multi_label: bool = False
