"""Named entities, as crowd workers tagged them (Rodrigues et al. 2014), on a pretrained two-layer BERT."""

from pathlib import Path

import torch
from torch import Tensor, nn
lazy from transformers import AutoModel, AutoTokenizer

from ..datasets.task import require
from .task import Labelled, Task

_TAGS = ["O", *(f"{part}-{kind}" for kind in ("PER", "LOC", "ORG", "MISC") for part in "BI")]
_LONGEST, _TRUSTED = 96, 100


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained("google/bert_uncased_L-2_H-128_A-2", add_pooling_layer=False)
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self.out = nn.Linear(128, len(_TAGS))

    def forward(self, ids: Tensor) -> Tensor:
        used = ids[:, : int(ids.any(0).sum())]  # most batches are far shorter than the longest sentence
        logits = self.out(self.bert(used, (used > 0).long())[0])
        return nn.functional.pad(logits, (0, 0, 0, _LONGEST - used.shape[1]))


def _read(path: Path) -> tuple[Tensor, Tensor]:
    """Lines of a word and a tag, with a blank one after each sentence. A word's tag goes to its first token."""
    blocks = require(path).read_text(encoding="utf-8-sig").split("\n\n")
    sentences = [[line.split() for line in block.strip().splitlines()] for block in blocks if block.strip()]
    tokens = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")(
        [[line[0] for line in lines] for lines in sentences],
        is_split_into_words=True,
        truncation=True,
        padding="max_length",
        max_length=_LONGEST,
    )
    tags = []
    for row, lines in enumerate(sentences):
        words = tokens.word_ids(row)
        tags.append([-100 if w in (None, words[i - 1]) else _TAGS.index(lines[w][-1]) for i, w in enumerate(words)])
    return torch.tensor(tokens.input_ids), torch.tensor(tags)


def entities(tags: list[int]) -> set[tuple[int, int, int]]:
    """The start, end and kind of each. An I- tag that continues nothing starts one, as in CoNLL's scorer."""
    found, start, kind = set(), 0, 0
    for place, tag in enumerate([*tags, 0]):
        if tag % 2 or (tag + 1) // 2 != kind:
            found |= {(start, place, kind)} if kind else set()
            start, kind = place, (tag + 1) // 2
    return found


def entity_f1(logits: Tensor, true: Tensor) -> float:
    rows = zip(logits.argmax(-1), true)
    pairs = [(entities(guess[tags >= 0].tolist()), entities(tags[tags >= 0].tolist())) for guess, tags in rows]
    return 200 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)


def tokens(folder: Path, seed: int) -> Task:
    """Entity F1. It reads ``crowd.txt``, ``truth.txt`` for the same sentences, and ``test.txt``, in ``conll/``."""
    (x, given), (same_x, true), (test_x, test) = (_read(folder / f"conll/{n}.txt") for n in ("crowd", "truth", "test"))
    if not torch.equal(x, same_x):
        raise ValueError("crowd.txt and truth.txt differ in their words. Give both the same sentences, in one order.")
    pool = Labelled(x, true, given).rows(torch.randperm(len(x)))
    train, trusted = pool.rows(slice(_TRUSTED, None)), pool.rows(slice(_TRUSTED))
    return Task(train, trusted, Labelled(test_x, test, test), Tagger, entity_f1, 6, 32, 1e-3)
