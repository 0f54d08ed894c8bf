"""The tasks that the tables share, and the small MLP that is trained on them, on the CPU."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn
from torch.nn import functional as F

from ..datasets import IN_MEMORY
from ..datasets.task import Rows, Task
from ..datasets.texts import read_corpus
from ..models import mlp
from ..presets import PRESETS
from ..runner import Workplace
from ..trainer import CrossEntropy

NOISY = "uniform10", "uniform40", "pair40", "feature40", "cifar10n", "texts"
EPOCHS, _BATCH, _LR = 20, 128, 1e-3
_FOLDS, _FOLD_EPOCHS = 5, 5
_TEXT_WIDTH, _TRUSTED_TEXTS = 256, 200
_FASHION, _CIFAR = replace(PRESETS["light"].columns["clean"], rows=10_000), PRESETS["mlp"].columns["cifar10n"]


class Table(NamedTuple):
    """``measure`` takes a task's name, the folders and a seed, and gives a figure under each heading."""

    tasks: Iterable[str]
    measure: Callable[[str, Workplace, int], dict[str, float]]


def load(name: str, place: Workplace, seed: int) -> Task:
    """``texts``, ``cifar10n``, or Fashion-MNIST that is ``clean`` or has the noise of that name."""
    if name == "texts":
        corpus = read_corpus(place.data)
        counts = TfidfVectorizer(sublinear_tf=True).fit(corpus.train).transform(corpus.train + corpus.test)
        topics = TruncatedSVD(_TEXT_WIDTH, random_state=0).fit(counts[: len(corpus.train)]).transform(counts)
        x, test_x = F.layer_norm(torch.tensor(topics).float(), [_TEXT_WIDTH]).tensor_split([len(corpus.train)])
        return corpus.task(x, test_x, _TRUSTED_TEXTS, 0)
    settings = _CIFAR if name == "cifar10n" else replace(_FASHION, noise=name.replace("clean", "real"))
    return IN_MEMORY[settings.dataset](place.data, settings, seed, place.cache)


def network(task: Task, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return mlp(task.train.x[0].shape, task.classes)


def epochs_of(model: nn.Module, rows: Rows, criterion: Any = None, epochs: int = EPOCHS) -> Iterator[int]:
    """Train with AdamW on a cosine, and yield the number of epochs done after each."""
    criterion, optimizer = criterion or CrossEntropy(), torch.optim.AdamW(model.parameters(), _LR, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(epochs):
        for index in torch.randperm(len(rows)).split(_BATCH):
            x = rows.x[index]
            optimizer.zero_grad()
            criterion(model(x), rows.y[index], inputs=x, index=index).backward()
            optimizer.step()
        schedule.step()
        yield epoch + 1


def train(model: nn.Module, rows: Rows, criterion: Any = None, epochs: int = EPOCHS) -> nn.Module:
    for _ in epochs_of(model, rows, criterion, epochs):
        pass
    return model


@torch.no_grad()
def probs_of(model: nn.Module, rows: Rows) -> Tensor:
    return model(rows.x).softmax(1)


def cross_validated(task: Task, seed: int) -> Tensor:
    """Each training row's probabilities, from a model that was stopped early and never saw it."""
    rows, probs = task.train, torch.empty(len(task.train), task.classes)
    for fold in torch.arange(len(rows)) % _FOLDS == torch.arange(_FOLDS)[:, None]:
        probs[fold] = probs_of(train(network(task, seed), rows[~fold], epochs=_FOLD_EPOCHS), rows[fold])
    return probs


def percent(marks: Any) -> float:
    return 100 * torch.as_tensor(marks).double().mean().item()


def accuracy(model: nn.Module, rows: Rows) -> float:
    return percent(probs_of(model, rows).argmax(1) == rows.y)
