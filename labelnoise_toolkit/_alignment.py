"""Match the rows and classes of several arguments: by name where they carry names, and otherwise by position."""

import warnings
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import UNLABELLED, as_labels, as_probs, encode, is_labelled, to_numpy


class Scored(NamedTuple):
    """Probabilities in the labels' row order, each label's column or -100, and each column's class."""

    probs: NDArray[Any]
    given: NDArray[Any]
    classes: NDArray[Any]


def has_index(values: Any) -> bool:
    return hasattr(values, "iloc")


def line_up(values: Any, anchor: Any, name: str, fit: Callable[[Any], float] | None = None) -> Any:
    """``values`` in the row order of ``anchor``, if both have a pandas index.

    The index 0, 1, 2... may name rows or only count them. Where the two readings differ, ``fit`` scores each.
    """
    if not (has_index(values) and has_index(anchor)) or values.index.equals(anchor.index) or len(values) != len(anchor):
        return values
    counted = any(np.array_equal(part.index, np.arange(len(part))) for part in (values, anchor))
    if not (values.index.is_unique and anchor.index.is_unique and values.index.isin(anchor.index).all()):
        if counted:
            return values
        raise ValueError(
            f"The pandas index of {name} does not name the same rows as that of the labels. Select the same rows of "
            "both, or use .to_numpy() to match them by position."
        )
    named = values.reindex(anchor.index)
    if not counted:
        return named
    if fit is not None:
        return max(named, values, key=fit)
    warnings.warn(
        f"The pandas index of {name} is in another order than that of the labels, and one of them just counts from 0, "
        "so rows are matched by position. Use .loc[labels.index] to match by index, or .to_numpy() to confirm this.",
        stacklevel=3,
    )
    return values


def category_order(labels: Any) -> NDArray[Any] | None:
    """The categories of a pandas Categorical, in their own order."""
    dtype = labels.dtypes.iloc[0] if has_index(labels) and labels.ndim == 2 else getattr(labels, "dtype", None)
    if (categories := getattr(dtype, "categories", None)) is None:
        return None
    names = as_labels(categories, "The labels' categories")
    return names[is_labelled(names)]


def read_scored(probs: Any, labels: Any, classes: Any = None) -> Scored:
    """Find each label's column: by the columns' names, by ``classes``, or else by number or sorted order."""
    array = as_labels(labels)

    def read(table: Any) -> Scored:
        values = as_probs(table, len(array))
        count = values.shape[1]
        order = None if classes is None else as_labels(classes, "classes")
        named = named_classes(getattr(table, "columns", None), array if order is None else order, "probs")
        if named is not None:
            if order is None:
                order = named if named.dtype.kind == "U" else np.sort(named)
            given, order = encode(array, order, count)
            columns = encode(order, named)[0]
            return Scored(values if (columns == np.arange(count)).all() else values[:, columns], given, order)
        categories = category_order(labels)
        if order is None and categories is not None and len(categories) == count:
            # scikit-learn sorts its columns, while a model of the category codes follows the categories.
            readings = (Scored(values, *encode(array, names)) for names in (categories, np.sort(categories)))
            return max(readings, key=_support)
        return Scored(values, *encode(array, order, count))

    return read(line_up(probs, labels, "probs", lambda table: _support(read(table))))


def _support(scored: Scored) -> float:
    rows = np.flatnonzero(scored.given != UNLABELLED)
    return float(scored.probs[rows, scored.given[rows]].sum())


def named_classes(headings: Any, labels: NDArray[Any], name: str) -> NDArray[Any] | None:
    """The class that each heading names, as "cat" and "P(Cat)" both do. None if they are not about these labels."""
    if headings is None or list(headings) == list(range(len(headings))):
        return None
    present, texts = np.unique(labels[is_labelled(labels)]), [str(heading) for heading in headings]
    start, end = (_shared_start([text[::step] for text in texts]) for step in (1, -1))
    # Classes may share letters too, so any part of what all the headings share may be decoration.
    cuts = [[text[a : len(text) - b] for text in texts] for a in range(start + 1) for b in range(end + 1)]
    for spell in (str, _plain):
        known = {spell(label): label for label in present.tolist()}
        for cut in cuts:
            keys = [spell(text) for text in cut]
            if len(set(keys)) == len(keys) and len(known) == len(present) and set(known) <= set(keys):
                others = [text for text, key in zip(cut, keys) if key not in known]
                if present.dtype.kind == "U":
                    return np.array([known.get(key, text) for text, key in zip(cut, keys)])
                if all(text.removeprefix("-").isdecimal() for text in others):
                    return np.array([known[key] if key in known else int(key) for key in keys])
    lacking = [label for label in present.tolist() if str(label) not in texts]
    if present.dtype.kind == "U" and 0 < len(lacking) < len(present):
        raise ValueError(f"{name} names its classes, but not {lacking[:10]}. Spell them as the labels do, or add them.")
    return None


def _shared_start(texts: list[str]) -> int:
    return len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*texts))))


def _plain(label: Any) -> str:
    return str(label).casefold().strip().removesuffix(".0")


def read_trusted(trusted: Any, labels: Any, anchor: Any = None) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """The positions of the verified rows, and their true labels.

    ``trusted`` has an entry a row, with None, NaN or -100 where there is none, or maps positions to labels. A pandas
    column follows the index of ``labels``, or else that of ``anchor``, and may then hold the verified rows alone.
    """
    given, anchor = as_labels(labels), labels if has_index(labels) else anchor
    if trusted is None:
        return np.arange(0), given[:0]

    def read(column: Any) -> tuple[NDArray[np.intp], NDArray[Any]]:
        held = column if isinstance(column, list | tuple) else to_numpy(column)
        entries = [_entry(entry) for entry in held] if np.iterable(held) else []
        if len(entries) != len(given):
            raise ValueError(f"trusted must have one entry for each of the {len(given)} rows, None where unverified.")
        rows = np.flatnonzero([entry is not None for entry in entries])
        if not len(rows):
            return rows, given[:0]
        true = as_labels([entries[row] for row in rows], "trusted")
        numbers_for_flags = given.dtype == bool and true.dtype.kind in "iuf" and np.isin(true, (0, 1)).all()
        true = true.astype(bool) if numbers_for_flags else true
        if (true.dtype.kind == "U") != (given.dtype.kind == "U") or (true.dtype == bool) != (given.dtype == bool):
            raise TypeError("trusted must hold verified labels of the same type as the others, not a mask or codes.")
        return rows, true.astype(np.int64) if true.dtype.kind == "f" else true

    def agreement(column: Any) -> float:
        rows, true = read(column)
        return float(np.sum(given[rows] == true))

    if isinstance(trusted, Mapping):
        entries = {_entry(row): label for row, label in trusted.items()}
        if strays := [row for row in entries if not isinstance(row, int) or not 0 <= row < len(given)]:
            raise ValueError(f"trusted names the row {strays[0]!r}. Use positions from 0 to {len(given) - 1}.")
        return read([entries.get(row) for row in range(len(given))])
    if has_index(trusted) and has_index(anchor) and len(trusted) < len(anchor):
        if not (trusted.index.is_unique and anchor.index.is_unique and trusted.index.isin(anchor.index).all()):
            raise ValueError("The pandas index of trusted must name rows of the labels, each once. Select those rows.")
        return read(trusted.astype(object).reindex(anchor.index))
    return read(line_up(trusted, anchor, "trusted", agreement))


def _entry(entry: Any) -> Any:
    """A plain label, or None for any kind of gap."""
    if hasattr(entry, "item"):
        if np.prod(entry.shape) != 1:
            raise ValueError(f"An entry of trusted has shape {tuple(entry.shape)}. Pass one verified label a row.")
        entry = entry.item()
    gap = type(entry).__name__ in ("NAType", "NaTType") or entry != entry or entry in (UNLABELLED, str(UNLABELLED), "")
    return None if gap else entry
