"""The datasets that stay on disk, each in its publisher's layout."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from ..settings import Settings
from .ballots import read_ballots
from .task import ImageFiles, Rows, Task, draw, require

_WEBVISION_CLASSES = 50


def clothing1m(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Clothing1M. Its clean validation rows are trusted, and its clean training rows are not used."""
    lists = require(folder / "noisy_label_kv.txt", folder / "annotations" / "noisy_label_kv.txt").parent
    noisy, clean = (_labelled(lists / f"{kind}_label_kv.txt") for kind in ("noisy", "clean"))

    def part(name: str, labels: dict[str, int]) -> Rows:
        path = lists / f"{name}_key_list.txt"
        return _rows(folder, {key: _look_up(labels, key, path) for key in _lines(path)}, settings)

    trusted = draw(part("clean_val", clean), settings.trusted)[0]
    return Task(14, part("noisy_train", noisy), trusted, part("clean_test", clean))


def food101n(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Food-101N, tested on Food-101. Rows whose label was verified as right are trusted."""
    noisy, clean = folder / "Food-101N_release", folder / "food-101"
    numbers = {name: number for number, name in enumerate(_lines(noisy / "meta" / "classes.txt")[1:])}

    def rows(root: Path, keys: Iterable[str]) -> Rows:
        return _rows(root / "images", {key: _look_up(numbers, key.split("/")[0], root) for key in keys}, settings)

    verdicts = _labelled(noisy / "meta" / "verified_train.tsv", header=True)
    trusted = draw(rows(noisy, (key for key, right in verdicts.items() if right)), settings.trusted)[0]
    assert isinstance(trusted.x, ImageFiles)
    held_out = set(trusted.x.paths)
    keys = (key for key in _lines(noisy / "meta" / "imagelist.tsv")[1:] if f"{noisy / 'images'}/{key}" not in held_out)
    test = rows(clean, (f"{key}.jpg" for key in _lines(clean / "meta" / "test.txt")))
    return Task(len(numbers), rows(noisy, keys), trusted, test)


def webvision(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """WebVision's Google images of the first 50 classes. Its validation rows are split into trusted and test rows."""

    def part(root: Path, name: str) -> Rows:
        labels = _labelled(folder / "info" / name)
        return _rows(root, {key: label for key, label in labels.items() if label < _WEBVISION_CLASSES}, settings)

    verified = part(require(folder / "val_images_256", folder / "val_images"), "val_filelist.txt")
    trusted, test = draw(verified, settings.trusted, settings.test)
    return Task(_WEBVISION_CLASSES, part(folder, "train_filelist_google.txt"), trusted, test)


def votes(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Any image folder with a votes.csv: a header, then each image's path and a column for each annotator."""
    cast = read_ballots(require(folder / "votes.csv"))
    ballots = {key: Counter(vote for vote in row if vote) for key, row in cast.items()}
    names, ties = sorted({name for ballot in ballots.values() for name in ballot}), random.Random(0)
    labels = {
        key: names.index(max(ballot, key=lambda n: (ballot[n], ties.random()))) for key, ballot in ballots.items()
    }
    unanimous = {key: labels[key] for key, ballot in ballots.items() if len(ballot) == 1 and ballot.total() > 1}
    trusted, test = draw(_rows(folder, unanimous, settings), settings.trusted, settings.test)
    assert isinstance(trusted.x, ImageFiles) and isinstance(test.x, ImageFiles)
    held_out = {*trusted.x.paths, *test.x.paths}
    rest = {key: label for key, label in labels.items() if f"{folder}/{key}" not in held_out}
    train = _rows(folder, rest, settings)
    train.votes = torch.tensor([[names.index(vote) if vote else -100 for vote in cast[key]] for key in rest])
    return Task(len(names), train, trusted, test)


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in require(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _labelled(path: Path, header: bool = False) -> dict[str, int]:
    """Lines of a key, white space and a number."""
    labels = {}
    for line in _lines(path)[header:]:
        *key, label = line.rsplit(maxsplit=1)
        if not key or not label.isdecimal():
            raise ValueError(f"{path} has the line {line!r}. Each line must be a path, a space and a number.")
        labels[key[0]] = int(label)
    return labels


def _look_up(labels: Mapping[str, int], key: str, source: Path) -> int:
    if key not in labels:
        raise ValueError(f"{source} lists {key!r}, which has no label. Remove the line, or unpack the lists again.")
    return labels[key]


def _rows(root: Path, labels: dict[str, int], settings: Settings) -> Rows:
    paths = [f"{root}/{key}" for key in labels]
    if missing := next((path for path in paths if not os.path.isfile(path)), None):
        raise FileNotFoundError(f"{missing} is listed but missing. Unpack all the images, or remove it from the list.")
    return Rows(
        ImageFiles(paths, settings.resize, settings.size), torch.tensor(list(labels.values()), dtype=torch.long)
    )
