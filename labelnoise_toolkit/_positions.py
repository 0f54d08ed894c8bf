"""Examples that have a label at each of many positions: tokens, pixels, or the labels of multi-label data."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ._arrays import UNLABELLED
from ._devices import send

_STRIDE = 2654435769  # 2**32 over the golden ratio: its multiples fall in step with no image's width


@dataclass(frozen=True)
class Positions:
    """Some of the positions of a target of ``shape``, as indices into it when it is flat."""

    shape: torch.Size
    kept: Tensor

    @classmethod
    def labelled(cls, target: Tensor) -> Positions:
        """All but the padding. On an accelerator, finding them waits for the device."""
        return cls(target.shape, (target != UNLABELLED).flatten().nonzero()[:, 0])

    @property
    def example(self) -> Tensor:
        """The row of the batch that each is in."""
        return self.kept // self.shape[1:].numel()

    @property
    def place(self) -> Tensor:
        """Its flat position in that row."""
        return self.kept % self.shape[1:].numel()

    def take(self, values: Tensor) -> Tensor:
        """Those entries of a tensor of ``shape``, which may have more dimensions after it."""
        flat = values.flatten(0, len(self.shape) - 1)
        return flat if len(flat) == len(self.kept) else flat.index_select(0, send(self.kept, values))

    def spread(self, values: Tensor) -> Tensor:
        """The reverse of `take`, with zeros at the other positions."""
        flat = values.new_zeros(self.shape.numel(), *values.shape[1:])
        return flat.index_copy(0, send(self.kept, values), values).unflatten(0, self.shape)

    def only(self, chosen: Tensor) -> Positions:
        """``chosen`` are distinct indices into ``kept``, in order."""
        return replace(self, kept=self.kept[send(chosen, self.kept)])


def spread_sample(total: int, most: int, seed: int = 0) -> Tensor:
    """Up to ``most`` numbers under ``total``, in order: one from each of as many equal runs."""
    count = min(total, most)
    edges = torch.arange(count + 1) * total // max(count, 1)
    return edges[:-1] + ((torch.arange(count) + seed * count) % 2**30 * _STRIDE % 2**32 * edges.diff() >> 32)


class Layout:
    """Finds the classes among the dimensions of logits: second, as torch's losses have them, or last.

    Where both would fit, it goes by the last batch in which only one did.

    Args:
        multi_label: Whether logits have the target's own shape, with one for each label.
    """

    def __init__(self, multi_label: bool = False) -> None:
        self.multi_label = multi_label
        self._last_seen: int | None = None

    def has_positions(self, logits: Tensor) -> bool:
        return self.multi_label or logits.dim() > 2

    def take(self, logits: Tensor, positions: Positions) -> Tensor:
        """The logits at those positions, of shape (positions, classes), or (positions, 1) if each has one logit."""
        shape = positions.shape
        if self.multi_label:
            if logits.shape != shape or len(shape) != 2:
                raise ValueError(
                    f"With multi_label=True, logits and labels are both of shape (batch, labels), not "
                    f"{tuple(logits.shape)} and {tuple(shape)}. Pass a logit, and 0 or 1, for each label."
                )
            return positions.take(logits)[:, None]
        if logits.shape == shape and 1 in (shape[1], shape[-1]):
            return positions.take(logits)[:, None]
        return positions.take(logits.movedim(self._class_dimension(logits, shape), -1))

    def _class_dimension(self, logits: Tensor, shape: torch.Size) -> int:
        fitting = [dim for dim in (1, logits.dim() - 1) if logits.shape[:dim] + logits.shape[dim + 1 :] == shape]
        if not fitting or logits.dim() < 3:
            raise ValueError(
                f"Logits of shape {tuple(logits.shape)} do not fit labels of shape {tuple(shape)}. Pass a class number "
                "for each position, and logits with one more dimension, second or last, for the classes."
            )
        if len(fitting) == 1:
            self._last_seen = fitting[0]
        if self._last_seen in fitting:
            return self._last_seen
        if logits.dim() > 3 or logits.stride(1) == 1:  # an image, or a sequence that was transposed for torch's loss
            return 1
        warnings.warn(
            f"Logits of shape {tuple(logits.shape)} have as many positions as classes, so the classes are taken to be "
            "last. If they are second, pad the sequences by one position.",
            stacklevel=2,
        )
        return 2


@dataclass(frozen=True)
class Picked:
    """A model's inputs, and the positions at which its logits are wanted. Calling a model on it gives a row each."""

    inputs: Any
    positions: Positions
    layout: Layout
