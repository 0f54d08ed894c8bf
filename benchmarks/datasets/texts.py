"""Texts with real label noise, from two CSV files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from transformers import AutoTokenizer

from labelnoise_toolkit.tables import read_table

from ..settings import Settings
from .task import Rows, Task, draw, require


class Corpus(NamedTuple):
    train: list[str]
    given: Tensor
    true: Tensor
    test: list[str]
    test_true: Tensor
    classes: int

    def task(self, x: Tensor, test_x: Tensor, trusted_rows: int, rows: int) -> Task:
        """With these inputs in place of the texts."""
        trusted, train = draw(Rows(x, self.true, self.given), trusted_rows, rows)
        assert train.given is not None
        return Task(self.classes, Rows(train.x, train.given), trusted, Rows(test_x, self.test_true), train.y)


def read_corpus(folder: Path) -> Corpus:
    train = read_table(require(folder / "texts/train.csv"), ("text", "label", "true_label"))
    test = read_table(require(folder / "texts/test.csv"), ("text", "true_label"))
    columns = train.column("label"), train.column("true_label"), test.column("true_label")
    names, codes = np.unique(np.concatenate(columns), return_inverse=True)
    if "" in names:
        raise ValueError("A label in texts/train.csv or texts/test.csv is blank. Fill it in, or delete its row.")
    given, true, test_true = torch.tensor(codes).split([len(column) for column in columns])
    return Corpus(train.column("text"), given, true, test.column("text"), test_true, len(names))


def texts(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Texts with a given and a true label, such as NoisyAG-News."""
    corpus = read_corpus(folder)
    tokenizer = AutoTokenizer.from_pretrained(settings.tokenizer or settings.model)
    x, test_x = (
        torch.tensor(tokenizer(part, max_length=settings.size, truncation=True, padding="max_length").input_ids)
        for part in (corpus.train, corpus.test)
    )
    return corpus.task(x, test_x, settings.trusted, settings.rows)
