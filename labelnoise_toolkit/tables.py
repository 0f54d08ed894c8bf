"""Read CSV files of labels as people and spreadsheets save them."""

import bz2
import csv
import gzip
import lzma
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from ._arrays import UNLABELLED

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MOST_TITLE_LINES = 20
_GAPS = {"", "n/a", "<na>", "nan", "null", "\\n", "?", "-", "--", "\u2013", "\u2014", str(UNLABELLED)}
_GAPS |= {"#n/a", "#div/0!", "#name?", "#ref!", "#value!"}


class Table(NamedTuple):
    """The headings, in lower case with ``_`` between words; each row's cells; and the line on which each row ends."""

    headings: list[str]
    rows: list[list[str]]
    lines: list[int]

    def column(self, heading: str) -> list[str]:
        """A column's cells, all blank if the file lacks it."""
        if self.headings.count(heading) > 1:
            raise ValueError(f"The file has two columns called {heading!r}. Remove or rename one.")
        if heading not in self.headings:
            return [""] * len(self.rows)
        place = self.headings.index(heading)
        return [row[place] for row in self.rows]


def read_table(path: str | os.PathLike[str], needs: Collection[str] = (), *, least_columns: int = 2) -> Table:
    """Read a UTF-8 file whose cells are parted by commas, semicolons, tabs or bars. It may be compressed.

    Titles above the header, blank rows, repeated headers and the spaces round cells are dropped.

    Args:
        path: The file.
        needs: Headings that it must have.
        least_columns: The fewest headings that it may have.
    """
    try:
        with _OPENERS.get(Path(path).suffix, open)(path, "rt", newline="", encoding="utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    limit = csv.field_size_limit(2**31 - 1)
    try:
        found = _find_header(lines, lambda names: len(names) >= least_columns and set(needs) <= set(names))
        if found is None:
            wanted = f"the columns {list(needs)}" if needs else f"{least_columns} columns or more"
            raise ValueError(f"{path} needs a header with {wanted}, but starts {''.join(lines[:1])[:80]!r}.")
        return _read_rows(path, lines, *found)
    finally:
        csv.field_size_limit(limit)


def _headings(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\s_-]+", "_", normalize("NFKC", cell).casefold().strip("\ufeff# \t")) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(lines: list[str], suits: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        readings = {
            mark: _headings(next(csv.reader([line], delimiter=mark, skipinitialspace=True))) for mark in ",;\t|"
        }
        if marks := [mark for mark, names in readings.items() if suits([name for name in names if name])]:
            mark = max(marks, key=lambda mark: len(readings[mark]))
            return start, mark, readings[mark]
    return None


def _read_rows(path: Any, lines: list[str], start: int, delimiter: str, headings: list[str]) -> Table:
    table, width, first = Table(headings, [], []), len(headings), _headings(headings[:1])
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(islice(lines, start + 1, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            cells, line = [cell.strip() for cell in row], start + 1 + reader.line_num
            if any(cells[width:]):
                raise ValueError(
                    f"Line {line} of {path} has more cells than the header's {width}. Give each column a heading, and "
                    f"put quotes round any cell that holds {delimiter!r}."
                )
            if any(cells) and not (_headings(cells[:1]) == first and _headings(cells) == headings):
                table.rows.append(cells[:width] + [""] * (width - len(cells)))
                table.lines.append(line)
    except csv.Error as error:
        raise ValueError(
            f"Line {line + 1} of {path} has a stray quote ({error}). Put quotes round the cell and double those in it."
        ) from error
    return table


def spelling(cell: str) -> str:
    """What is left of a label without its case, its spacing, a full stop, or the zeros that a spreadsheet moves."""
    text = " ".join(normalize("NFKC", cell).replace("\u2212", "-").casefold().split())
    number = re.fullmatch(r"([+-]?\d+)(?:[.,]0*)?", text)
    return str(int(number[1])) if number else text.removesuffix(".") or text


def is_gap(cell: str) -> bool:
    """Whether a cell is one of the marks for "no label" that are never a class."""
    return spelling(cell) in _GAPS


def tidy_labels(cells: Iterable[str], missing: Collection[str] | None = None) -> dict[str, str | None]:
    """Map each cell to its class, in that class's commonest spelling, or to None if it is a gap.

    Args:
        cells: All the labels of a file.
        missing: The marks for "no label", beside a blank. By default, the usual ones. ``NA``, ``None`` and ``-1`` are
            then refused if they could as well be classes.

    >>> tidy_labels(["cat", "Cat", "cat", "dog.", "dog", "NA"])
    {'cat': 'cat', 'Cat': 'cat', 'dog.': 'dog', 'dog': 'dog', 'NA': None}
    """
    counts, forms = Counter(cells), defaultdict(list)
    for cell in counts:
        forms[spelling(cell)].append(cell)
    names = {
        key: key if _is_number(key) else min(found, key=lambda cell: (-counts[cell], len(cell), cell))
        for key, found in forms.items()
    }
    gaps = _usual_gaps(names) if missing is None else {"", *map(spelling, missing)}
    for key, found in forms.items():
        if len(key) == 1 and {key, key.upper()} <= set(found) and key != key.upper():
            raise ValueError(f"The labels {found} differ only in case. Spell each class one way, or rename one.")
    return {cell: None if spelling(cell) in gaps else names[spelling(cell)] for cell in counts}


def _is_number(key: str) -> bool:
    return key.removeprefix("-").isdecimal()


def _usual_gaps(names: dict[str, str]) -> set[str]:
    doubtful = {"na", "none", "-1"} & set(names)
    others = {key: name for key, name in names.items() if key not in _GAPS | doubtful}
    numbers = {int(key) for key in others if _is_number(key)}
    gaps = _GAPS | doubtful
    if "-1" in doubtful and numbers and (min(numbers) < 0 or numbers == {1}):
        gaps, doubtful = gaps - {"-1"}, doubtful - {"-1"}
    if names.get("none") == "none" and not numbers:  # programs write None or NONE
        gaps, doubtful = gaps - {"none"}, doubtful - {"none"}
    for key in sorted(doubtful):
        if key == "-1":
            could_be_a_class = bool(numbers) and not {0, 1, 2} <= numbers
        else:
            styles = str.islower, str.isupper, str.istitle
            could_be_a_class = any(style(names[key]) and any(map(style, others.values())) for style in styles)
        if could_be_a_class:
            raise ValueError(
                f"{names[key]!r} could be a class beside {sorted(others.values())[:5]}, or a mark for no label. "
                "Leave those cells blank if they have no label, or else rename the class."
            )
    return gaps
