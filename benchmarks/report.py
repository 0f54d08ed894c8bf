"""Markdown tables from the records."""

from pathlib import Path
from statistics import mean, stdev

from .figures import Cells, draw
from .methods import METHODS
from .presets import Preset
from .settings import digest
from .store import Record, read_records

_HEAD = """# Results

Test accuracy after the last epoch, in percent: the mean, the standard deviation, and in brackets the number of seeds.
*Loss* is the mean test log loss, where it was recorded.
The best of a column is bold, with and without trusted rows.
*Published* rows are other people's figures, mostly from their best epoch. `python -m benchmarks` writes this page from
`records.jsonl`.
"""


def write_report(presets: dict[str, Preset], folder: Path) -> Path:
    groups: dict[str, list[Record]] = {}
    for record in read_records(folder).values():
        groups.setdefault(digest(record["settings"], record["method"]), []).append(record)
    folder.mkdir(parents=True, exist_ok=True)
    sections, waiting = [_HEAD], []
    for name, preset in presets.items():
        rows = {m: [groups.get(digest(s.chosen(), m), []) for s in preset.columns.values()] for m in METHODS}
        cells = {method: row for method, row in rows.items() if method in preset.methods and any(row)}
        if not cells:
            waiting.append(f"- `{name}`: {preset.about}")
            continue
        draw(preset, cells, folder / f"{name}.png")
        hardware = sorted({record["hardware"] for row in cells.values() for cell in row for record in cell})
        sections += [f"## {name}\n\n{preset.about}\n", _table(preset, cells)]
        sections.append(f"![{name}]({name}.png)\n\n`python -m benchmarks {name}`, on {'; '.join(hardware)}.\n")
    if waiting:
        sections += ["## Presets that have not been run\n", *waiting, ""]
    (folder / "index.md").write_text("\n".join(sections))
    return folder / "index.md"


def _table(preset: Preset, cells: Cells) -> str:
    if preset.axis == "epoch":
        lines = [["Method", "Mean change of a probability, over the last third of the epochs"]]
        for method, (cell,) in cells.items():
            late = [value for record in cell for value in record["drift"][-max(len(record["drift"]) // 3, 1) :]]
            lines.append([METHODS[method].title, f"{mean(late):.4f}"])
    else:
        lines = [["Method", "Trusted rows", *preset.columns]]
        for method, row in cells.items():
            texts = [_cell(cell, _is_best(cells, method, column)) for column, cell in enumerate(row)]
            trusted = "yes" if METHODS[method].trusted else "no"
            lines.append([METHODS[method].title, trusted, *texts])
        for title, figures in preset.published.items():
            lines.append([f"*Published:* {title}", "", *("failed" if f is None else f"{f:.1f}" for f in figures)])
    lines.insert(1, ["---"] * len(lines[0]))
    missing = [method for method in preset.methods if method not in cells]
    note = f"\nNot run: {', '.join(missing)}.\n" if missing else ""
    if mixed := [title for column, title in enumerate(preset.columns) if _mixes_labels(cells, column)]:
        note += f"\nThe methods had different noisy labels in: {', '.join(mixed)}. Redo them with one `--cache`.\n"
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + note


def _mixes_labels(cells: Cells, column: int) -> bool:
    """Feature-dependent noise comes from a trained model, so one seed gives other labels on another processor."""
    drawn = {(r["seed"], r["labels"]) for row in cells.values() for r in row[column] if "labels" in r}
    return len(drawn) > len({seed for seed, _ in drawn})


def _cell(records: list[Record], best: bool) -> str:
    if not records:
        return "not run"
    scores = [record["accuracy"] for record in records]
    text = f"**{mean(scores):.1f}**" if best else f"{mean(scores):.1f}"
    text += f" ± {stdev(scores):.1f}" if len(scores) > 1 else ""
    text += f", top-5 {mean(record['top5'] for record in records):.1f}" if "top5" in records[0] else ""
    losses = [record["log_loss"] for record in records if "log_loss" in record]
    return f"{text} ({len(scores)})" + (f", loss {mean(losses):.2f}" if len(losses) == len(scores) else "")


def _is_best(cells: Cells, method: str, column: int) -> bool:
    peers = (name for name in cells if METHODS[name].trusted == METHODS[method].trusted and name != "ceiling")
    scores = {name: round(mean(r["accuracy"] for r in cells[name][column]), 1) for name in peers if cells[name][column]}
    return method in scores and scores[method] == max(scores.values())
