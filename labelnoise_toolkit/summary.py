"""How noisy is the data, and which rows are worth checking?"""

from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

lazy from .plots import plot_summary
lazy from .suspects import Suspects

_SHOWN = 8
_ODDS_SLACK = 3.0


class ClassRate(NamedTuple):
    """A given label, how many rows have it, and the share of them that are expected to be wrong."""

    given: Any
    rows: int
    rate: float


class Confusion(NamedTuple):
    """How many rows are expected to be wrong, of those with one label that look like another class."""

    given: Any
    suggested: Any
    wrong: float


@dataclass(frozen=True, eq=False)
class Summary:
    """What `Suspects.summary` found. It prints in a terminal or a notebook.

    Attributes:
        rows: How many labelled rows there are.
        rate: The expected share of wrong labels: the mean confidence.
        interval: The table's own bounds on that share. Without any, the shares if every row's odds were three times
            lower or higher, with the rows that were not assessed all right or all wrong.
        classes: ``(given, rows, rate)`` for each label, noisiest first.
        confusions: ``(given, suggested, wrong)``, commonest first.
        to_check: The top of the table, less the verified rows: as many as are expected to be wrong.
        found: ``found[n]`` is how many wrong labels to expect in the first n rows that are not yet verified.
        unassessed: How many rows nothing was learned about.
    """

    rows: int
    rate: float
    interval: tuple[float, float]
    classes: list[ClassRate]
    confusions: list[Confusion]
    to_check: Suspects
    found: NDArray[np.float64]
    unassessed: int

    def plot(self) -> Figure:
        """See `plots.plot_summary`. Needs the ``plot`` extra."""
        return plot_summary(self)

    def __repr__(self) -> str:
        lines = self._sentences()
        for title, rows in self._tables().items():
            widths = [max(map(len, column)) for column in zip(*rows)]
            lines += ["", title, *("".join(cell.rjust(width + 2) for cell, width in zip(row, widths)) for row in rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p>{' '.join(self._sentences())}</p>"]
        for title, rows in self._tables().items():
            tags = ["th"] + ["td"] * len(rows)
            cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
            parts.append(f"<table><caption>{title}</caption><tr>{'</tr><tr>'.join(cells)}</tr></table>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _sentences(self) -> list[str]:
        (low, high), count = self.interval, len(self.to_check)
        return [
            f"About {self.rate:.1%} of {self.rows:,} labels are wrong (from {low:.1%} to {high:.1%}).",
            f"Rows worth checking: {count:,}, of which about {self.found[count]:,.0f} are wrong.",
            *[f"Rows that were never assessed: {self.unassessed:,}."] * bool(self.unassessed),
        ]

    def _tables(self) -> dict[str, list[tuple[str, ...]]]:
        tables: dict[str, list[tuple[str, ...]]] = {
            "Noisiest labels": [
                ("given", "rows", "wrong"),
                *((repr(label), f"{rows:,}", f"{rate:.1%}") for label, rows, rate in self.classes[:_SHOWN]),
            ],
            "Commonest confusions": [
                ("given", "suggested", "rows"),
                *((repr(a), repr(b), f"{wrong:,.1f}") for a, b, wrong in self.confusions[:_SHOWN]),
            ],
            "Check first": [
                ("index", "given", "suggested", "confidence"),
                *((str(i), repr(a), repr(b), f"{c:.3f}") for i, a, b, c in self.to_check[:_SHOWN]),
            ],
        }
        return {title: rows for title, rows in tables.items() if len(rows) > 1}


def summarise(table: Suspects) -> Summary:
    if not len(table):
        raise ValueError("The table has no rows to summarise. Use the whole table, or a slice that is not empty.")
    wrong = table.confidence.astype(np.float64)
    names, codes = np.unique(np.concatenate([table.given, table.suggested]), return_inverse=True)
    labels, (given, suggested) = names.tolist(), np.split(codes, 2)
    sizes, totals = np.bincount(given).tolist(), np.bincount(given, wrong).tolist()
    classes = [ClassRate(label, size, total / size) for label, size, total in zip(labels, sizes, totals) if size]
    disputed = given != suggested
    pairs, pair_of = np.unique((given * len(labels) + suggested)[disputed], return_inverse=True)
    counts = zip(pairs.tolist(), np.bincount(pair_of, wrong[disputed]).tolist())
    confusions = [Confusion(labels[pair // len(labels)], labels[pair % len(labels)], count) for pair, count in counts]
    order = np.argsort(-wrong, kind="stable")
    unverified = table[order[~table.verified[order]]]
    found = np.append(0, unverified.confidence.cumsum(dtype=np.float64))
    return Summary(
        len(table),
        float(wrong.mean()),
        table.interval or _interval(wrong, table.assessed),
        sorted(classes, key=lambda row: -row.rate),
        sorted(confusions, key=lambda row: -row.wrong),
        unverified[: round(found[-1])],
        found,
        int((~table.assessed).sum()),
    )


def _interval(wrong: NDArray[Any], assessed: NDArray[np.bool_]) -> tuple[float, float]:
    chance = 2 * np.sqrt(np.sum(wrong * (1 - wrong))) / len(wrong)
    low, high = (
        np.where(assessed, wrong * factor / (wrong * factor + 1 - wrong), factor > 1).mean()
        for factor in (1 / _ODDS_SLACK, _ODDS_SLACK)
    )
    return float(max(low - chance, 0)), float(min(high + chance, 1))
