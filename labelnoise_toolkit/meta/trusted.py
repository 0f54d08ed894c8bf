"""Read batches of verified rows from whatever holds them, without touching the user's random streams."""

import copy
import random
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from .._batch import binary_labels, check_range
from .._devices import send
from .._models import is_one_logit, map_tensors, private_rng
from .._positions import Layout, Picked, Positions, spread_sample
from ..data import LABEL_KEYS, IndexedDataset, model_inputs

_MAX_STREAMED_ROWS = 100_000
_MOST_CHECKED_ROWS = 2**14  # of a dataset that has to load a row to give its label
_PROBED_ROWS = 8  # a few, since labels for one position each look like a column
_MOST_POSITIONS = 2**16  # in one reading of the trusted rows


class TrustedLabels(NamedTuple):
    """``place`` is each one's position in its row, if a row has many."""

    true: Tensor
    given: Tensor | None
    place: Tensor | None


@dataclass
class TrustedBatch:
    """If a row has many labels, ``inputs`` are `Picked`, and the labels are those of its positions."""

    inputs: Any
    true: Tensor
    given: Tensor | None

    @property
    def labels(self) -> TrustedLabels:
        place = self.inputs.positions.place if isinstance(self.inputs, Picked) else None
        return TrustedLabels(self.true, self.given, place)

    def check(self, classes: int) -> None:
        if (self.true < 0).any():
            raise ValueError("A trusted row has a negative label. Keep only rows whose class was verified.")
        check_range(self.true, classes, "The trusted set")
        if self.given is not None:
            check_range(self.given, classes, "The trusted set's third column, the label first given,")

    def thinned(self, rows_read: int) -> TrustedBatch:
        """With so few positions that ``rows_read`` such rows take a bounded amount of memory."""
        if not isinstance(self.inputs, Picked):
            return self
        positions = self.inputs.positions
        chosen = spread_sample(len(self.true), _MOST_POSITIONS * positions.shape[0] // rows_read)
        inputs = replace(self.inputs, positions=positions.only(chosen))
        return TrustedBatch(inputs, self.true[chosen], None if self.given is None else self.given[chosen])


class TrustedSet:
    """Rows of ``(x, y)``, ``(x, y, given)`` or mappings, in a fixed shuffled order that repeats.

    A loader lends its dataset, its choice of rows and its ``collate_fn``. It is never iterated, so a batch depends
    on its position alone and a resumed run sees the same rows. A stream is read once into memory.

    With a ``layout``, a row may have a label at each of many positions.

    Attributes:
        has_positions: Whether they do.
    """

    def __init__(self, source: Any, layout: Layout | None = None) -> None:
        self._layout, self.has_positions = layout, layout is not None and layout.multi_label
        self._collate: Any = _collate
        rows = None
        if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
            if source.batch_sampler is None:
                raise TypeError("The trusted loader has batch_size=None. Pass a dataset of single rows instead.")
            rows = _sampled_rows(source)
            self._collate = _collate if source.collate_fn is default_collate else source.collate_fn
            source = source.dataset
        elif isinstance(source, DataLoader | IterableDataset):
            if isinstance(source, DataLoader):
                self._collate, source = source.collate_fn, source.dataset
            with _private_streams(0):
                source = list(islice(source, _MAX_STREAMED_ROWS + 1))
            if len(source) > _MAX_STREAMED_ROWS:
                raise ValueError(f"The trusted stream has over {_MAX_STREAMED_ROWS:,} rows. Pass a map-style Dataset.")
        if isinstance(source, tuple | Tensor | np.ndarray | Mapping | str) or not (
            isinstance(source, Sized) and hasattr(source, "__getitem__")
        ):
            raise TypeError(
                f"trusted must be a Dataset or DataLoader that can be read many times, not a {type(source).__name__}. "
                "Wrap tensors in TensorDataset(x, y), pass a loader rather than its iterator, or pass None."
            )
        if isinstance(source.dataset if isinstance(source, Subset) else source, IndexedDataset):
            raise TypeError("trusted is an IndexedDataset, whose index would be read as a label. Pass it unwrapped.")
        positions = torch.arange(len(source)) if rows is None else torch.tensor(rows, dtype=torch.long)
        if not len(positions):
            raise ValueError("The trusted set is empty. Pass verified rows, or trusted=None if there are none.")
        self._source: Any = source
        self._columns: list[Tensor] | None = None
        if type(source) is TensorDataset and self._collate is _collate:  # labels are read on the host, without a wait
            labels = (column if column.is_floating_point() else column.long() for column in source.tensors[1:])
            self._columns = [*source.tensors[:1], *(column.cpu() for column in labels)]
        self._order = positions[torch.randperm(len(positions), generator=torch.Generator().manual_seed(0))]
        self.has_positions = isinstance(self.take(0, _PROBED_ROWS).inputs, Picked)

    def __len__(self) -> int:
        return len(self._order)

    def check(self, classes: int) -> None:
        """Refuse now a row that would be refused when its turn came."""
        if self._columns is not None and not self.has_positions:
            self._split([None, *(labels[self._order] for labels in self._columns[1:])]).check(classes)
        else:
            for _ in self.batches(0, _MOST_CHECKED_ROWS, 32, classes):
                pass

    def split(self, count: int) -> tuple[TrustedSet, TrustedSet]:
        """The first ``count`` rows of the order, and the rest, which may be none."""
        first, rest = copy.copy(self), copy.copy(self)
        first._order, rest._order = self._order[:count], self._order[count:]
        return first, rest

    def take(self, start: int, count: int) -> TrustedBatch:
        """``count`` rows from position ``start``, or all of them if there are fewer."""
        rows = self._order[torch.arange(start, start + min(count, len(self))) % len(self)]
        if self._columns is not None:
            return self._split([column.index_select(0, send(rows, column)) for column in self._columns])
        with _private_streams(start):
            return self._split(self._collate([self._source[row] for row in rows.tolist()]))

    def batches(self, start: int, count: int, size: int, classes: int | None) -> Iterator[TrustedBatch]:
        """The same rows as `take`, in batches. Their labels are checked if ``classes`` is given."""
        end = start + min(count, len(self))
        for position in range(start, end, size):
            batch = self.take(position, min(size, end - position))
            if classes is not None:
                batch.check(classes)
            yield batch

    def _split(self, batch: Any) -> TrustedBatch:
        inputs, true, given = _columns_of(batch)
        inputs = map_tensors(Tensor.detach, inputs)
        many = isinstance(true, Tensor) and (self.has_positions or not is_one_logit(true))
        if many and self._layout is not None:
            if given is not None and getattr(given, "shape", None) != true.shape:
                raise ValueError("The trusted rows' true and given labels differ in shape. Pad both alike, with -100.")
            positions = Positions.labelled(true.cpu())
            inputs, true = Picked(inputs, positions, self._layout), positions.take(true.cpu())
            given = None if given is None else positions.take(given.cpu())
        return TrustedBatch(inputs, *_whole_labels(true, given))


def _sampled_rows(loader: DataLoader[Any]) -> list[int] | None:
    """The rows that a sampler picks from; None for all."""
    batches: Any = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # accelerate's shards
    sampler = getattr(batches, "sampler", None)
    if isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
        return None
    with _private_streams(0):
        rows = getattr(sampler, "indices", sampler)
        return sorted({int(row) for row in ([row for batch in batches for row in batch] if rows is None else rows)})


def _collate(rows: list[Any]) -> Any:
    """torch's collation, except that a list of numbers in a mapping is one tensor and text columns are dropped."""
    if isinstance(rows[0], Mapping):
        keys = [key for key, value in rows[0].items() if key in LABEL_KEYS or not isinstance(value, str)]
        rows = [{key: torch.tensor(row[key]) if type(row[key]) is list else row[key] for key in keys} for row in rows]
    try:
        return default_collate([_with_plain_labels(row) for row in rows])
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The trusted rows cannot be stacked ({error}). Make each input a tensor and each label a class number, "
            "with -100 for a first label that is not known, or pass a DataLoader with your own collate_fn."
        ) from error
    except RuntimeError as error:
        raise ValueError("The trusted rows differ in shape. Pass a DataLoader whose collate_fn pads them.") from error


def _with_plain_labels(row: Any) -> Any:
    """torch collates a column by its first entry's type, so it cannot mix numbers, numpy's and 0-d tensors."""

    def plain(label: Any) -> Any:
        return label.item() if getattr(label, "ndim", None) == 0 else label

    if isinstance(row, Mapping):
        return {key: plain(value) if key in (*LABEL_KEYS, "given") else value for key, value in row.items()}
    return (*row[:1], *map(plain, row[1:])) if isinstance(row, tuple | list) else row


def _columns_of(batch: Any) -> tuple[Any, Any, Any]:
    if isinstance(batch, Mapping) and any(key in batch for key in LABEL_KEYS):
        return model_inputs(batch), batch.get("labels", batch.get("label")), batch.get("given")
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return batch[0], batch[1], batch[2] if len(batch) > 2 else None
    raise ValueError("A trusted row must be (x, y), (x, y, given), or a mapping with a 'labels' entry.")


def _whole_labels(true: Any, given: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(true, Tensor):  # beside whole labels, a column of floats is more likely to hold weights
        if isinstance(given, Tensor) and (true.is_floating_point() or not given.is_floating_point()):
            given = binary_labels(given)
        true = binary_labels(true)
    for labels in (true,) if given is None else (true, given):
        if not isinstance(labels, Tensor) or labels.dim() != 1 or labels.is_floating_point():
            raise TypeError(
                "Each trusted label must be one whole class number. Encode names as numbers, and put several "
                "inputs in a tuple: ((a, b), y). For tokens, pixels or several labels a row, use MetaLabelNet."
            )
    return true.long(), None if given is None else given.long()


@contextmanager
def _private_streams(seed: int) -> Iterator[None]:
    """Augmentations draw from torch, numpy or the random module."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with private_rng(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


TrustedSource = Dataset[Any] | DataLoader[Any] | list[Any]
