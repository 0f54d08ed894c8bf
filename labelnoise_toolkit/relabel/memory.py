"""What the method remembers of the rows that it has seen."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._devices import fetch, send
from .._rows import RowTable, Storage
from .._state import Stateful, is_set, unset
from ..meta.teacher import surviving_share

WINDOW_ROWS = 4096
_CENTRE_ROWS = 256
_CHANCE_SWING = 0.02  # squared distance between label shares: ten times what shuffling leaves over that many rows
_LEAST_LOG_PROB = -30.0


class Evidence(NamedTuple):
    """Class scores for each unit: the model's, and the weighted Gaussian process's if it has been consulted."""

    model: Tensor
    trusted: Tensor | None


def opinion(logits: Tensor) -> Tensor:
    """Log-probabilities, bounded so that they can be averaged. A row that is not finite gives zeros: no opinion."""
    return logits.log_softmax(1).clamp_(min=_LEAST_LOG_PROB).nan_to_num_()


class Centre(Stateful):
    """Takes passing swings out of each class's score: ``scores - (mean of the last 256 rows - lagged mean)``.

    A model's taste for a class can swing within a few steps, and targets that echo it make the swing grow until
    classes die. DINO centres its teacher for the same reason. If the labels' own shares swing too, as in sorted data,
    the swing is real and is left alone.
    """

    saved = ("recent", "lagged")

    def __init__(self, lag: float) -> None:
        super().__init__()
        self.lag, self.recent, self.lagged = lag, unset(), unset()  # a row of mean scores, and one of label shares

    def observe(self, scores: Tensor, given: Tensor, rows: int, step: int) -> Tensor:
        """Update both means, and centre these scores. ``given`` are the labels at face value, of ``rows`` examples."""
        mean = torch.stack([scores, given]).mean(1)
        if not is_set(self.recent):
            self.recent = self.lagged = mean
        pace = -math.expm1(-rows / _CENTRE_ROWS)
        self.recent = self.recent.lerp(mean.to(self.recent), pace)
        self.lagged = self.lagged.lerp(mean.to(self.lagged), min(1 - surviving_share(step, step + 1, self.lag), pace))
        return self.forward(scores)

    def forward(self, scores: Tensor) -> Tensor:
        if not is_set(self.recent):
            return scores
        swing, label_swing = self.recent - self.lagged
        return scores.addcmul(swing, label_swing @ label_swing < _CHANCE_SWING, value=-1)


class RowAverage(RowTable):
    """Each row's scores averaged over its visits (temporal ensembling), with the same lag as the teacher's weights."""

    saved = ("values", "visited")

    def __init__(self, storage: Storage, lag: float) -> None:
        super().__init__(storage)
        self.lag = lag
        self.visited = torch.zeros(self.rows, dtype=torch.float32, device=self.device)  # the last step, counted from 1

    def observe(self, index: Tensor, scores: Tensor, step: int) -> Tensor:
        """``index`` and ``scores`` must be on the table's device."""
        kept = surviving_share(self.visited.index_select(0, index).to(scores), step + 1, self.lag)
        self.visited.index_fill_(0, index, step + 1)
        return self.blend(index, scores, 1 - kept[:, None])


class Bank(Stateful):
    """The evidence on every training row. It lets the live logits stand in for the teacher's, at no cost."""

    def __init__(self, storage: Storage, lag: float, trusted: bool) -> None:
        super().__init__()
        self.model = RowAverage(storage, lag)
        self.trusted = RowAverage(storage, lag) if trusted else None

    def observe(self, index: Tensor, new: Evidence, step: int) -> Evidence:
        index, model, *trusted = fetch([index, *(s for s in new if s is not None)], self.model.visited.device)
        model = send(self.model.observe(index, model, step), new.model)
        if self.trusted is None:
            return Evidence(model, None)
        if new.trusted is None:
            return Evidence(model, self.trusted.read(index, model))
        return Evidence(model, send(self.trusted.observe(index, trusted[0], step), model))

    def has_seen(self, index: Tensor) -> Tensor:
        return self.model.visited[index.to(self.model.visited.device)].to(index.device) > 0

    def read(self, index: Tensor, like: Tensor) -> Evidence:
        return Evidence(self.model.read(index, like), None if self.trusted is None else self.trusted.read(index, like))


class Recent(NamedTuple):
    model: Tensor
    labels: Tensor
    trained: Tensor


class Window(Stateful):
    """About the last 4,096 rows, or the positions that count as that many, for refits."""

    saved = ("model", "labels", "trained", "position", "filled")

    def __init__(self) -> None:
        super().__init__()
        self.model, self.labels, self.trained = unset(), unset(), unset()
        self.position = self.filled = 0

    def add(self, units: Recent, size: int = WINDOW_ROWS) -> None:
        """The first call sets the ``size``."""
        if not self.filled:
            self.model, self.labels, self.trained = (c.new_zeros(size, *c.shape[1:]) for c in units)
        count, size = len(units.labels), len(self.labels)
        if count > size:  # evenly spaced, in case the batch is sorted
            units = Recent(*(column[:: math.ceil(count / size)] for column in units))
            count = len(units.labels)
        start = self.position if self.position + count <= size else 0
        for stored, column in zip((self.model, self.labels, self.trained), units):
            stored[start : start + count] = column
        self.position, self.filled = start + count, max(self.filled, start + count)

    def read(self) -> Recent:
        return Recent(self.model[: self.filled], self.labels[: self.filled], self.trained[: self.filled])
