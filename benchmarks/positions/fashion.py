"""A segmentation task and a multi-label one, made from Fashion-MNIST at half its size."""

from pathlib import Path

import torch
from sklearn.metrics import average_precision_score, jaccard_score
from torch import Tensor, nn
from torch.nn import functional as F

import labelnoise_toolkit as lt
from examples import sources

from .task import Labelled, Task

_TEST_ROWS = 4000
_KIND = torch.tensor([1, 2, 1, 2, 1, 3, 1, 3, 4, 3])  # tops; trousers and dresses; shoes; bags. 0 is the background.
_WRONG_MASKS, _MISSING_RATES = 0.4, torch.linspace(0.1, 0.6, 10)


def _draw(folder: Path, train: bool, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Distinct random pictures, from 0 to 1, and their classes."""
    x, y = sources.fashion_mnist(folder, train)
    index = torch.randperm(len(y))[: torch.Size(shape).numel()]
    return F.avg_pool2d((x[index] - x.min()) / (x.max() - x.min()), 2).unflatten(0, shape), y[index].view(shape)


class Segmenter(nn.Module):
    """Each pixel sees its neighbours, and a summary of the whole picture."""

    def __init__(self) -> None:
        super().__init__()
        self.near = nn.Conv2d(1, 16, 3, padding=1)
        self.whole = nn.Sequential(nn.Flatten(), nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 16))
        self.out = nn.Linear(16, 5)

    def forward(self, x: Tensor) -> Tensor:
        return self.out((self.near(x).movedim(1, 3) + self.whole(x)[:, None, None]).relu())


def pixels(folder: Path, seed: int) -> Task:
    """Mean IoU. In 40% of the masks the garment has another class, which may be the background."""

    def masks(train: bool, rows: int) -> Labelled:
        x, y = _draw(folder, train, (rows,))
        inside, wrong = x[:, 0] > 0.1, lt.UniformNoiser(_WRONG_MASKS, seed, classes=range(5)).corrupt(_KIND[y])
        return Labelled(x, inside * _KIND[y][:, None, None], inside * wrong[:, None, None])

    def score(logits: Tensor, true: Tensor) -> float:
        return 100 * jaccard_score(true.flatten(), logits.argmax(-1).flatten(), average="macro")

    pool, test = masks(True, 2100), masks(False, _TEST_ROWS)
    return Task(pool.rows(slice(2000)), pool.rows(slice(2000, None)), test, Segmenter, score, 40, 32, 3e-3)


class Spotter(nn.Module):
    """Which classes are among a row's pictures?"""

    def __init__(self) -> None:
        super().__init__()
        self.each = nn.Sequential(nn.Flatten(2), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.out = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.each(x).amax(1))


def multi_label(folder: Path, seed: int) -> Task:
    """Mean average precision. A row is three pictures, and 10 to 60% of each label's positives are missing."""

    def triples(train: bool, rows: int) -> Labelled:
        x, y = _draw(folder, train, (rows, 3))
        true = F.one_hot(y, 10).amax(1).float()
        return Labelled(x, true, lt.MultiLabelNoiser(_MISSING_RATES, random_state=seed).corrupt(true))

    def score(logits: Tensor, true: Tensor) -> float:
        return 100 * average_precision_score(true, logits)

    pool, test = triples(True, 4200), triples(False, 3333)
    return Task(pool.rows(slice(4000)), pool.rows(slice(4000, None)), test, Spotter, score, 40, 64, 3e-3, True)
