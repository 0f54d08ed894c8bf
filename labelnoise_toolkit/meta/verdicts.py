"""Gather `MetaLabelNet`'s verdicts on labels, of which a row may have many."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._positions import Positions
from ..audit import Suspects, suspects_table


class Judged(NamedTuple):
    """Labels, on the host. ``own`` is the probability of the ``given`` one, and ``position`` has a column an axis."""

    row: Tensor
    position: Tensor
    given: Tensor
    best: Tensor
    own: Tensor


def judge(probs: Tensor, given: Tensor, index: Tensor, positions: Positions | None) -> Judged:
    """``probs`` and ``given`` have a row for each label, and ``index`` for each example."""
    position = index.new_empty(len(index), 0)
    if positions is not None:
        position = torch.stack(torch.unravel_index(positions.place, positions.shape[1:]), 1)
        index = index[positions.example]
    return Judged(index, position, given, probs.argmax(1), probs.gather(1, given.clamp(min=0)[:, None])[:, 0])


def most_suspect(batches: Iterable[Judged], most: int, names: NDArray[Any]) -> Suspects:
    """Only twice ``most`` are held at a time, beside one batch, so memory does not grow with rows times pixels."""
    held: list[Judged] = []
    count = 0
    for batch in batches:
        held.append(batch)
        if (count := count + len(batch.own)) > 2 * most:
            held, count = [_least_likely(held, most)], most
    row, position, given, best, own = (column.numpy() for column in _least_likely(held, most))
    table = suspects_table(np.arange(len(own)), given, best, own, names)
    position = position[table.index]
    return replace(table, index=row[table.index], position=position[:, 0] if position.shape[1] == 1 else position)


def _least_likely(batches: list[Judged], most: int) -> Judged:
    joined = Judged(*(torch.cat(column) for column in zip(*batches)))
    kept = joined.own.topk(min(most, len(joined.own)), largest=False).indices
    return Judged(*(column[kept] for column in joined))
