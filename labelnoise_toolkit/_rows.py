"""A table with one row of numbers for each training row."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ._devices import check_available, fetch, send
from ._state import State, Stateful, is_set, unset


class Storage(NamedTuple):
    """A table's length, its device if that is not the logits', and the size above which it is in half precision."""

    rows: int
    device: torch.device | None = None
    max_bytes: float = float("inf")


class RowTable(Stateful):
    """Holds ``values``, which start at zero and are made when the first batch shows their width."""

    saved: ClassVar[tuple[str, ...]] = ("values",)
    may_be_half = ("values",)

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.rows, self.device, self.max_bytes = storage
        self.values = unset()
        if self.device is not None:
            check_available(self.device, "bank_device")

    def read(self, index: Tensor, like: Tensor) -> Tensor:
        """Those rows, with the width, precision and device of ``like``."""
        if not is_set(self.values):
            return like.new_zeros(len(index), like.shape[1])
        return send(self.values.index_select(0, index.to(self.values.device)).to(like.dtype), like)

    def write(self, index: Tensor, rows: Tensor) -> None:
        if not is_set(self.values):
            small = rows.element_size() * self.rows * rows.shape[1] <= self.max_bytes
            dtype = rows.dtype if small else torch.float16
            self.values = torch.zeros(self.rows, rows.shape[1], dtype=dtype, device=self.home(rows.device))
        rows, index = fetch([rows.to(self.values.dtype), index], self.values.device)
        self.values.index_copy_(0, index, rows)

    def blend(self, index: Tensor, new: Tensor, share: Tensor | float) -> Tensor:
        """Set ``row = (1 - share) * row + share * new`` wherever that is finite, and return the rows."""
        old = self.read(index, new)
        change = (merge_repeats(index, new) - old).nan_to_num_(0, 0, 0)
        blended = change.mul_(share).add_(old)
        self.write(index, blended)
        return blended

    def home(self, device: torch.device) -> torch.device:
        return self.device or device

    def check_saved(self, state: State) -> None:
        rows = len(torch.atleast_1d(state["values"]))
        if rows and rows != self.rows:
            raise ValueError(f"The state has {rows} rows, not {self.rows}. Load this data's state.")


def merge_repeats(index: Tensor, values: Tensor, *, total: bool = False) -> Tensor:
    """Give rows that share an index their mean or total, so that writing them to a table has one outcome."""
    if index.device.type == "cpu" and len(set(index.tolist())) == len(index):
        return values
    groups = torch.searchsorted(index.sort().values, index)[:, None].expand_as(values)
    return values.scatter_reduce(0, groups, values, "sum" if total else "mean", include_self=False).gather(0, groups)
