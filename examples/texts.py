"""The CSV of labelled texts that the text examples read."""

import argparse

import pandas as pd

from labelnoise_toolkit.tables import is_gap, read_table, spelling, tidy_labels

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def text_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("csv", help="with the columns text and noisy_label, and perhaps clean_label and split")
    parser.add_argument("--missing", nargs="*", help="all the marks for no label, if not the usual ones")
    return parser


def read_texts(path: str, missing: list[str] | None = None) -> tuple[pd.DataFrame, list[str]]:
    """The rows that have a text, with "" for no label and a split of train, validation or test; and the classes."""
    try:
        file = read_table(path, ("text", "noisy_label"))
        columns = {name: file.column(name) for name in ("text", "noisy_label", "clean_label", "split")}
        table = pd.DataFrame(columns, index=file.lines, dtype=str).query("text != ''")
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
    try:
        names = tidy_labels([*table.noisy_label, *table.clean_label], missing)
    except ValueError as error:
        raise SystemExit(f"{path}: {error} --missing lists the marks for no label.") from error
    split = table.split.map(lambda cell: "train" if is_gap(cell) else SPLITS.get(spelling(cell)))
    if split.isna().any():
        line = split.isna().idxmax()
        raise SystemExit(f"Line {line} of {path} has the split {table.split[line]!r}. Use train, validation or test.")
    labels = {column: table[column].map(names).fillna("") for column in ("noisy_label", "clean_label")}
    classes = sorted({name for name in names.values() if name is not None})
    if len(classes) < 2:
        raise SystemExit(f"{path} has the classes {classes}. A classifier needs two or more.")
    print(f"{len(classes)} classes: {classes}")
    return table.assign(split=split, **labels), classes
