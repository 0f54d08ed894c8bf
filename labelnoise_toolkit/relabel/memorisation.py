"""Measure how much the model has memorised, by keeping a few labels from it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._models import map_tensors
from .._positions import Positions
from .._state import Stateful
from .gate import FEW_ROWS, few_rows_error, standard_error

_SLOT_BITS = 14
_SLOTS = 2**_SLOT_BITS
_GOLDEN = 2654435769  # 2**32 over the golden ratio: it spreads any run of consecutive keys evenly over the slots
_PRIME, _PLACES = 2**31 - 1, 1_000_003
_NEVER_HELD = 200  # keys; a dataset that ends below this could spare too few rows to measure anything
_MOST_HELD = 1000
_LARGEST_BOOST, _BISECTIONS = 8.0, 9
_LEAST_VARIANCE = 1e-9
_FINGERPRINT_WIDTH = 1024


class Memorisation(Stateful):
    """The *boost*: the nats by which training on a row has raised its own label's logit.

    A row's *agreement* is the probability that the model gives its label. With ``a`` the agreements of trained rows
    and ``h`` those of held-out ones, the boost solves

    ``mean sigmoid(logit(a) - boost) = mean h + caution * significance * few_rows_error``.

    So it errs low while few rows are held out. If more were taken out than was memorised, every label would count
    against itself, and classes would swap.

    Each key is hashed to a slot, which keeps its latest agreement. The lowest slots are held out. So memory is fixed,
    a row counts once however often it is seen, and both groups are equally fresh.

    Args:
        share: Of the rows to hold out.
        rows: The size of the training set, if known. No more than 1,000 rows are then held out.
        caution: More than 1 if no trusted rows check the result.
    """

    saved: ClassVar[tuple[str, ...]] = ("agreements", "boost")

    def __init__(self, share: float, rows: int | None = None, caution: float = 1) -> None:
        super().__init__()
        self.caution = caution
        self.held_slots = int(_SLOTS * min(share, _MOST_HELD / (rows or 1)))
        self.agreements = torch.full((_SLOTS,), -1.0, dtype=torch.float32)  # negative until a labelled row is seen
        self.boost = torch.zeros((), dtype=torch.float32)

    def slots(self, keys: Tensor) -> Tensor:
        slots = _hashed(keys)
        return slots.where(keys >= _NEVER_HELD, slots | _SLOTS // 2)

    def slots_at(self, keys: Tensor, positions: Positions) -> Tensor:
        """A slot for each position. They are held out by whole examples, since a neighbour would give a label away."""
        trained, held = self.is_trained(self.slots(keys))[positions.example], self.held_slots
        own = _hashed(keys[positions.example] * _PLACES % _PRIME + positions.place)
        return (held + own % (_SLOTS - held)).where(trained, own % max(held, 1))

    def is_trained(self, slots: Tensor) -> Tensor:
        return slots >= self.held_slots

    def observe(self, slots: Tensor, logits: Tensor, face_value: Tensor) -> None:
        agreement = torch.linalg.vecdot(logits.softmax(1) + 1, face_value) - 1  # -1 where there is no label
        self.agreements.scatter_reduce_(0, slots, agreement.to(self.agreements), "amax", include_self=False)

    def has_enough_held_out(self) -> Tensor:
        """To fit anything else to. Fewer come up again and again among recent rows, and would pass for many."""
        return (self.agreements[: self.held_slots] >= 0).sum() >= FEW_ROWS

    def measure(self, significance: float) -> Tensor:
        """Update `boost`, and return a bound on it that is a whole ``significance`` standard errors low."""
        seen, latest = self.agreements >= 0, self.agreements[self.held_slots :]
        held, trained = map(_Sample, *(column.tensor_split([self.held_slots]) for column in (self._compared(), seen)))
        deviation, rows = held.deviation.maximum(trained.deviation), held.size.clamp(min=1)
        errors = torch.stack([self.caution * few_rows_error(deviation, rows), standard_error(deviation, rows)])
        wanted = (held.mean + significance * errors).where(held.size > 0, 1)
        boosts, margins = torch.zeros_like(wanted), latest.logit(eps=1e-7)
        for halvings in range(1, _BISECTIONS + 1):
            tried = boosts + _LARGEST_BOOST / 2**halvings
            boosts = tried.where((margins - tried[:, None]).sigmoid_() @ trained.weights > wanted, boosts)
        self.boost = boosts[0].clone()
        return boosts[1]

    def _compared(self) -> Tensor:
        """What is averaged over the held-out rows, and over the trained ones."""
        return self.agreements


class PairedMemorisation(Memorisation):
    """Takes out the luck of the draw: the held-out rows' labels may be better or worse than the rest, all run long.

    That already shows in ``f``, a row's agreement at its first visit, before anything was memorised. So ``h`` becomes
    ``h - slope * (f - mean f of trained rows)``, with the slope of ``a`` on ``f`` (a control variate). The errors are
    then those of what ``f`` leaves unexplained. Where ``f`` says nothing, as when many rows share a slot, the slope is
    near 0. Under 100 held-out rows nothing is taken out, since the narrower errors could not be relied on.
    """

    saved = (*Memorisation.saved, "first")

    def __init__(self, share: float, rows: int | None = None, caution: float = 1) -> None:
        super().__init__(share, rows, caution)
        self.first = self.agreements.clone()

    def observe(self, slots: Tensor, logits: Tensor, face_value: Tensor) -> None:
        super().observe(slots, logits, face_value)
        self.first = self.first.where(self.first >= 0, self.agreements)

    def _compared(self) -> Tensor:
        trained = slice(self.held_slots, None)
        first = _Sample(self.first[trained], self.agreements[trained] >= 0)
        luck = (self.first - first.mean) * self.has_enough_held_out()
        covariance = (luck * self.agreements)[trained] @ first.weights
        return self.agreements - luck * covariance / first.deviation.square().clamp(min=_LEAST_VARIANCE)


def _hashed(keys: Tensor) -> Tensor:
    return (keys * _GOLDEN).bitwise_and_(2**32 - 1).bitwise_right_shift_(32 - _SLOT_BITS)


class _Sample:
    """The moments of those slots that have been seen."""

    def __init__(self, values: Tensor, seen: Tensor) -> None:
        self.size = seen.to(values).sum()
        self.weights = seen / self.size.clamp(min=1)
        self.mean = values @ self.weights
        self.deviation = ((values - self.mean).square() @ self.weights).sqrt()


def fingerprints(inputs: Any, like: Tensor) -> Tensor:
    """A key for each row of a batch that has no index, from the bits of its inputs. Zero padding does not change it.

    Rows that share a key within the batch get one that is never held out: an input that common cannot be spared.
    """
    keys = torch.zeros(len(like), dtype=torch.long, device=like.device)

    def add(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.shape[:1] == keys.shape and len(keys):
            flat = tensor.detach().reshape(len(keys), -1)
            flat = flat[:, :: flat.shape[1] // _FINGERPRINT_WIDTH + 1].to(keys.device)
            bits = flat.float().view(torch.int32) if flat.is_floating_point() else flat
            places = torch.arange(1, flat.shape[1] + 1, device=keys.device)
            keys.add_((bits * (places**3 * _GOLDEN % 1_000_003)).sum(1))
        return tensor

    map_tensors(add, inputs)
    ordered = keys.sort().values
    alone = torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys) == 1
    return keys % _PRIME * alone
