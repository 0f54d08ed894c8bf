"""One picture for each table."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .methods import METHODS
from .presets import Preset
from .store import Record

type Cells = dict[str, list[list[Record]]]
"""For each method and column, the records of its seeds."""


def draw(preset: Preset, cells: Cells, path: Path) -> None:
    figure = (_lines if preset.axis else _bars)(preset, cells)
    figure.savefig(path, dpi=90)


def _label(method: str) -> str:
    return METHODS[method].title.replace("`", "")


def _scores(row: list[list[Record]]) -> list[float]:
    return [float(np.mean([record["accuracy"] for record in cell])) if cell else np.nan for cell in row]


def _bars(preset: Preset, cells: Cells) -> Figure:
    figure = Figure((3 + 1.9 * len(preset.columns), 1 + 0.27 * len(cells)), layout="constrained")
    panels = figure.subplots(1, len(preset.columns), sharey=True, squeeze=False)[0]
    colours = ["tab:blue" if METHODS[method].ours else "silver" for method in cells]
    labels = [_label(method) + " *" * METHODS[method].trusted for method in cells]
    for panel, title, scores in zip(panels, preset.columns, zip(*map(_scores, cells.values()))):
        bars = panel.barh(labels, np.nan_to_num(scores), color=colours)
        panel.bar_label(bars, ["not run" if np.isnan(s) else f"{s:.1f}" for s in scores], padding=2, fontsize=8)
        panel.set(title=title, xlim=(0, 115), xticks=[0, 50, 100])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "last-epoch test accuracy, %" + " (* uses trusted rows)" * any("*" in s for s in labels), fontsize=10
    )
    return figure


def _lines(preset: Preset, cells: Cells) -> Figure:
    figure = Figure((6, 3.4), layout="constrained")
    panel = figure.subplots()
    for method, row in cells.items():
        if preset.axis == "epoch":
            drift = np.mean([record["drift"] for record in row[0]], axis=0)
            panel.semilogy(np.arange(len(drift)) + 2, np.where(drift > 0, drift, np.nan), ".-", label=_label(method))
            panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        else:
            panel.plot(list(preset.columns), _scores(row), "o-", label=_label(method))
    measure = "mean change of a probability" if preset.axis == "epoch" else "last-epoch test accuracy, %"
    panel.set(xlabel=preset.axis, ylabel=measure)
    panel.legend(fontsize=8)
    return figure
