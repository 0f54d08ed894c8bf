"""The table of suspect rows, and its trip through a spreadsheet."""

import csv
import os
import re
from collections import defaultdict, namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_labels, check_count, is_tensor
from .summary import Summary, summarise
from .tables import is_gap, read_table, spelling

Suspect = namedtuple("Suspect", "index given suggested confidence")
SuspectAt = namedtuple("SuspectAt", "index position given suggested confidence")

_ANSWER = "true_label"
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+@-])""")  # where a spreadsheet might start a cell, and run it


@dataclass(frozen=True, eq=False)
class Suspects:
    """Rows ranked from most to least suspect. Slice it for the top, or pass it to ``pandas.DataFrame``.

    Attributes:
        index: Each row's position in the data.
        given: Its label.
        suggested: The class that it looks like. Far down the table this is the given label.
        confidence: The probability that the given label is wrong.
        assessed: False for a row about which nothing was learned. Its confidence is the other rows' mean.
        verified: True for a row whose true label is known. Its confidence is 0 or 1.
        interval: Bounds on the share of wrong labels, where the table's maker knows them. A slice has none.
        position: If a row has many labels: which token or label this is, or a column for each axis of an image.
    """

    index: NDArray[np.intp]
    given: NDArray[Any]
    suggested: NDArray[Any]
    confidence: NDArray[Any]
    assessed: NDArray[np.bool_] = field(default_factory=lambda: np.ones(1, bool))
    verified: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(1, bool))
    interval: tuple[float, float] | None = None
    position: NDArray[np.intp] | None = None

    def __post_init__(self) -> None:
        for name in ("assessed", "verified"):
            object.__setattr__(self, name, np.broadcast_to(getattr(self, name), len(self)))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Suspects:
        """A table of some rows, by position, slice or mask."""
        chosen: Any = [rows] if isinstance(rows, int | np.integer) else rows
        columns: Any = (getattr(self, name)[chosen] for name in (*Suspect._fields, "assessed", "verified"))
        return replace(Suspects(*columns), position=None if self.position is None else self.position[chosen])

    def __iter__(self) -> Iterator[Any]:
        return map(
            Suspect if self.position is None else SuspectAt, *(column.tolist() for column in self.to_dict().values())
        )

    def __repr__(self) -> str:
        rows = [list(self[:0].to_dict()), *([*map(repr, row[:-1]), f"{row.confidence:.3f}"] for row in self[:10])]
        lines = [" ".join([f"{first:>8}", *(f"{c:>12}" for c in cells), f"{last:>10}"]) for first, *cells, last in rows]
        return "\n".join(lines + [f"... {len(self):,} rows in all"] * (len(self) > 10))

    def summary(self) -> Summary:
        """How noisy the labels are, which classes are confused, and which rows are worth checking."""
        return summarise(self)

    def to_dict(self) -> dict[str, NDArray[Any]]:
        """The four columns, and any positions. A pixel's is a tuple."""
        columns = {name: getattr(self, name) for name in (Suspect if self.position is None else SuspectAt)._fields}
        if self.position is not None and self.position.ndim > 1:
            columns["position"] = np.fromiter(map(tuple, self.position.tolist()), object, len(self))
        return columns

    def to_csv(self, path: str | os.PathLike[str], *, show: Mapping[str, Any] | None = None) -> None:
        """Write the table. Unless it has positions, a blank ``true_label`` column is added for `read_verified`.

        Text that a spreadsheet would run as a formula gets an apostrophe before it.

        Args:
            path: Where to write it.
            show: More columns for the reader, such as ``{"text": texts}``. Each has an entry for every row of the data.
        """
        own = self.to_dict()
        columns = {name: column.tolist() for name, column in own.items()}
        harmless = {name for name, column in own.items() if column.dtype.kind in "biuf"}
        if self.position is None:
            columns[_ANSWER] = [""] * len(self)
            harmless.add(_ANSWER)
        for name, values in (show or {}).items():
            if name in columns or len(values) <= self.index.max(initial=-1):
                raise ValueError(f"show[{name!r}] needs a name of its own, and an entry for every row of the data.")
            cells = [getattr(values, "iloc", values)[row] for row in columns["index"]]
            columns[name] = [cell.tolist() if is_tensor(cell) else cell for cell in cells]
        safe = (column if name in harmless else map(_defused, column) for name, column in columns.items())
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(chain([map(_defused, columns)], zip(*safe)))


def _defused(cell: Any) -> Any:
    return cell if isinstance(cell, int | float | np.number) else _FORMULA.sub(r"\1'", str(cell))


def read_verified(
    path: str | os.PathLike[str], classes: Any = None, *, numbers: bool = False
) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """The index and true label of each row whose ``true_label`` was filled in, in a file from `Suspects.to_csv`.

    The rows may be sorted or deleted, columns added, and the file saved with semicolons or tabs.

    Args:
        path: The edited file.
        classes: The classes' names, or how many there are. By default any whole number from 0 is a class.
        numbers: Give each label as its position in ``classes``, as a criterion takes it.
    """
    names = classes
    if classes is not None:
        names = (
            np.arange(check_count(classes, "classes", 2)) if np.ndim(classes) == 0 else as_labels(classes, "classes")
        )
    table, find = read_table(path, ("index", _ANSWER)), _Classes(names)
    answers: dict[int, int] = {}
    for line, index, cell in zip(table.lines, table.column("index"), table.column(_ANSWER)):
        if not cell or ((number := find(cell)) is None and is_gap(cell)):
            continue
        where = f"Line {line} of {path}"
        if number is None:
            known = "a class number. Pass classes=" if names is None else f"one of {names[:20].tolist()}. Correct it"
            raise ValueError(f"{where} has the {_ANSWER} {cell!r}, which is not {known}, or leave the cell blank.")
        if not spelling(index).isdecimal():
            raise ValueError(f"{where} has the index {index!r}. Leave that column as it was written, as plain numbers.")
        if answers.setdefault(int(spelling(index)), number) != number:
            raise ValueError(f"{where} gives row {index} a second, different {_ANSWER}. Keep one of them.")
    if not answers:
        raise ValueError(
            f"{path} has nothing in its {_ANSWER} column. Fill it in for each row checked, right or wrong."
        )
    codes = np.array(list(answers.values()))
    return np.array(list(answers), np.intp), codes if numbers or names is None else names[codes]


class _Classes:
    """Finds the class that a cell names: as it was written, or else as a person or a spreadsheet might respell it."""

    def __init__(self, names: NDArray[Any] | None) -> None:
        self._any_number = names is None
        self._exact: dict[str, int] = {}
        self._loose: dict[str, set[int]] = defaultdict(set)
        for number, name in enumerate([] if names is None else names.tolist()):
            self._exact[str(name)] = number
            for form in str(name), _defused(str(name)):
                self._loose[spelling(form)].add(number)

    def __call__(self, cell: str) -> int | None:
        if self._any_number:
            return int(spelling(cell)) if spelling(cell).isdecimal() else None
        matches = self._loose.get(spelling(cell), set())
        return self._exact.get(cell, min(matches) if len(matches) == 1 else None)
