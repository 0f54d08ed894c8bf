"""Pictures of matrices, suspect rows and soft labels. Needs the ``plot`` extra; nothing here calls ``show``."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ._alignment import has_index
from ._arrays import as_floats, check_count, to_numpy
from .audit import Suspects, class_names
from .noise.feature_dependent import FeatureDependentNoiser
from .summary import Summary
from .transition.matrix import check_transition, in_class_order, transition_error

_TEXT: dict[str, Any] = {"parse_math": False}  # class names are text, even with dollar signs in them


def plot_transition(T: Any, true: Any = None, *, classes: Any = None) -> Figure:
    """A heat map of ``T``, beside the ``true`` matrix if that is known."""
    size = len(check_transition(T))
    if classes is None and has_index(T) and T.index.dtype.kind not in "iu":
        classes = T.index
    order = class_names(classes, size)
    estimate, names = in_class_order(T, order), order.astype(str)
    panels = {"Transition matrix": estimate}
    if true is not None:
        true = in_class_order(true, order)
        panels = {f"Estimate (error {transition_error(estimate, true):.3f})": estimate, "True": true}
    figure, axes = plt.subplots(1, len(panels), figsize=(5.2 * len(panels) + 0.8, 5), layout="constrained")
    for ax, (title, matrix) in zip(np.atleast_1d(axes), panels.items()):
        image = ax.imshow(matrix, vmin=0, vmax=1, cmap="Blues")
        ax.set(title=title, xlabel="given label", ylabel="true class")
        if size <= 30:
            ax.set_xticks(range(size), names, rotation=45, ha="right", rotation_mode="anchor", **_TEXT)
            ax.set_yticks(range(size), names, **_TEXT)
        for i, j in np.argwhere(matrix >= 0.005) if size <= 15 else ():
            colour = "white" if matrix[i, j] > 0.55 else "black"
            ax.text(j, i, f"{matrix[i, j]:.2f}", ha="center", va="center", fontsize=7, color=colour)
    figure.colorbar(image, ax=axes, shrink=0.7)
    return figure


def plot_suspects(suspects: Suspects, images: Any, *, count: int = 16) -> Figure:
    """The most suspect images, with given and suggested labels.

    Args:
        suspects: From `rank_suspects` or a criterion's ``suspects``.
        images: An array or dataset, indexed as the table is. Channels may come first or last.
        count: How many to show.
    """
    top = suspects[: check_count(count, "count", 1)]
    titles = [f"#{i}, given {a}\nsuggest {b}" for i, a, b in zip(top.index, top.given, top.suggested)]
    figure = plt.figure(figsize=_size(len(top)), layout="constrained")
    _gallery(figure, images, top.index, titles)
    return figure


def plot_summary(summary: Summary, *, count: int = 12) -> Figure:
    """The noisiest classes, the commonest confusions, and how many wrong labels a review can expect to find."""
    figure, (rates, pairs, review) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
    classes, confusions = summary.classes[: check_count(count, "count", 1)], summary.confusions[:count]
    for ax, names, values in (
        (rates, [str(row.given) for row in classes], [row.rate for row in classes]),
        (pairs, [f"{row.given} \u2192 {row.suggested}" for row in confusions], [row.wrong for row in confusions]),
    ):
        ax.barh(range(len(names)), values)
        ax.set_yticks(range(len(names)), names, **_TEXT)
        ax.invert_yaxis()
    rates.axvspan(*summary.interval, color="grey", alpha=0.2, lw=0, zorder=0)
    rates.axvline(summary.rate, color="black", lw=1)
    rates.set(title=f"About {summary.rate:.1%} of the labels are wrong", xlabel="share wrong", ylabel="given label")
    rates.xaxis.set_major_formatter(PercentFormatter(1))
    pairs.set(title="Commonest confusions, given \u2192 suggested", xlabel="rows")
    review.plot(summary.found)
    review.axvline(len(summary.to_check), color="black", lw=1)
    review.set(title=f"{len(summary.to_check):,} rows are worth checking", xlabel="rows checked")
    review.set_ylabel("wrong labels expected")
    return figure


def plot_ambiguity(noiser: FeatureDependentNoiser, images: Any, *, count: int = 8) -> Figure:
    """The rows that a used noiser found most confident, above those that it found most ambiguous."""
    if not hasattr(noiser, "ambiguity_"):
        raise ValueError("The noiser has no scores yet. Pass a FeatureDependentNoiser after calling corrupt.")
    positions = np.flatnonzero(~np.isnan(noiser.ambiguity_))
    order = np.argsort(noiser.ambiguity_[positions])
    count = min(check_count(count, "count", 1), len(order))
    true, noisy = (noiser.classes_[codes] for codes in noiser._pairs)
    width, height = _size(count)
    figure = plt.figure(figsize=(width, 2 * height + 0.6), layout="constrained")
    parts: Any = figure.subfigures(2)
    for part, name, rows in zip(parts, ("Confident", "Ambiguous"), (order[:count], order[::-1][:count])):
        part.suptitle(name, fontweight="bold")
        titles = [f"{true[i]}\n" + f"flipped to {noisy[i]}" * int(true[i] != noisy[i]) for i in rows]
        _gallery(part, images, positions[rows], titles)
    return figure


def plot_label_drift(history: Sequence[Any], *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """How far soft labels move each epoch: the mean L1 change of a row, with the 10th to 90th percentile shaded.

    Args:
        history: The soft labels of the same rows after each epoch.
        ax: Where to draw, to compare several runs.
        label: This run's name in the legend.
    """
    if len(history) < 2:
        raise ValueError("Drift needs the soft labels of two epochs or more. Append them to a list after each.")
    pairs = pairwise(as_floats(labels, "history") for labels in history)
    changes = [np.abs(after - before).sum(1) for before, after in pairs]
    ax = ax or plt.subplots(layout="constrained")[1]
    epochs = np.arange(2, len(history) + 1)
    (line,) = ax.plot(epochs, np.mean(changes, 1), marker="o", label=label)
    ax.fill_between(epochs, *np.percentile(changes, [10, 90], axis=1), color=line.get_color(), alpha=0.15, lw=0)
    ax.set(xlabel="epoch", ylabel="change in a row's soft label (L1)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if label is not None:
        plt.setp(ax.legend().get_texts(), **_TEXT)
    return ax


def _size(count: int) -> tuple[float, float]:
    return 1.5 * min(count, 8), 1.85 * math.ceil(count / 8)


def _gallery(figure: Any, images: Any, rows: Any, titles: list[str]) -> None:
    for place, (row, title) in enumerate(zip(rows, titles), 1):
        item = (images.iloc if has_index(images) else images)[int(row)]
        pixels = to_numpy(item[0] if isinstance(item, tuple) else item).astype(float).squeeze()
        if pixels.ndim == 3 and pixels.shape[0] in (3, 4) and pixels.shape[2] not in (3, 4):
            pixels = np.moveaxis(pixels, 0, 2)
        if pixels.ndim not in (2, 3):
            raise ValueError(f"An image has shape {pixels.shape}. Reshape each to (height, width), with any channels.")
        ax = figure.add_subplot(math.ceil(len(rows) / 8), min(len(rows), 8), place)
        ax.imshow((pixels - pixels.min()) / (np.ptp(pixels) or 1), cmap="gray")
        ax.set_title(title, fontsize=8, **_TEXT)
        ax.axis("off")
