"""Last-epoch test accuracy of a small MLP on Fashion-MNIST under synthetic noise, beside the simple baselines."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from examples.sources import fashion_mnist

from .models import mlp

ROWS, TRUSTED, EPOCHS, WARMUP_EPOCHS, BATCH = 20_000, 1000, 24, 6, 125
WARMUP_STEPS = WARMUP_EPOCHS * ROWS // BATCH
NOISE: dict[str, Callable[[], Any]] = {
    "uniform 40%": lambda: lt.UniformNoiser(0.4, 0),
    "uniform 80%": lambda: lt.UniformNoiser(0.8, 0),
    "pair 40%": lambda: lt.ClassDependentNoiser(lt.pair_flip_matrix(10, 0.4), 0),
    "feature 40%": lambda: lt.FeatureDependentNoiser(0.4, 0, epochs=2),
    "none": lambda: lt.UniformNoiser(0, 0),
}


@dataclass
class Task:
    x: Tensor
    given: Tensor
    trusted: TensorDataset
    test: tuple[Tensor, Tensor]


Method = Callable[[Task, nn.Module], Any]


@cache
def load(folder: Path, noise: str) -> Task:
    x, true = (column[: ROWS + TRUSTED].clone() for column in fashion_mnist(folder, train=True))
    given = NOISE[noise]().corrupt(true, features=x)
    return Task(
        x[:ROWS], given[:ROWS], TensorDataset(x[ROWS:], true[ROWS:], given[ROWS:]), fashion_mnist(folder, False)
    )


def train(model: nn.Module, x: Tensor, y: Tensor, criterion: Any = None, epochs: int = EPOCHS) -> nn.Module:
    """SGD at 0.03 with momentum, cut tenfold after 12 and 20 epochs."""
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [12, 20])
    for _ in range(epochs):
        for index in torch.randperm(len(x)).split(BATCH):
            inputs, target = x.index_select(0, index), y[index]
            optimizer.zero_grad()
            if criterion is None:
                nn.functional.cross_entropy(model(inputs), target).backward()
            else:
                criterion(model(inputs), target, inputs=inputs, index=index).backward()
            optimizer.step()
        schedule.step()
    return model


def fine_tune(task: Task, model: nn.Module) -> None:
    x, true, _ = task.trusted.tensors
    train(train(model, task.x, task.given, epochs=WARMUP_EPOCHS), x, true)


def cleanlab(task: Task, model: nn.Module) -> None:
    """Drop the rows that it flags from five-fold, early-stopped probabilities."""
    from cleanlab.filter import find_label_issues

    probs = torch.empty(ROWS, 10)
    for fold in torch.arange(ROWS) % 5 == torch.arange(5)[:, None]:
        helper = train(mlp(784, 10), task.x[~fold], task.given[~fold], epochs=WARMUP_EPOCHS)
        probs[fold] = helper(task.x[fold]).softmax(1).detach()
    keep = ~torch.tensor(find_label_issues(task.given.numpy(), probs.numpy(), n_jobs=1))
    train(model, task.x[keep], task.given[keep])


def bank(task: Task, model: nn.Module, columns: int = 3, wrap: Callable[[Any], Any] = lambda inner: inner) -> None:
    trusted = TensorDataset(*task.trusted.tensors[:columns]) if columns else None
    train(model, task.x, task.given, wrap(lt.SoftLabelBank(model, trusted, task.given, warmup_steps=WARMUP_STEPS)))


def net(task: Task, model: nn.Module) -> None:
    train(model, task.x, task.given, lt.MetaLabelNet(model, task.trusted, warmup_steps=WARMUP_STEPS))


METHODS: dict[str, Method] = {
    "plain": lambda task, model: train(model, task.x, task.given),
    "cleanlab": cleanlab,
    "elr": lambda task, model: train(model, task.x, task.given, lt.ELR(ROWS)),
    "bank_untrusted": partial(bank, columns=0),
    "fine_tune": fine_tune,
    "bank": bank,
    "net": net,
}


def main(methods: dict[str, Method], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, nargs="?", default="data", help="the data folder; downloads go there")
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--noise", nargs="+", choices=NOISE, default=["uniform 80%", "feature 40%"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    print("| method |", " | ".join(args.noise), "|\n|" + "---|" * (len(args.noise) + 1))
    for name in args.methods:
        cells = []
        for noise in args.noise:
            task, scores = load(args.data, noise), []
            for seed in range(args.seeds):
                torch.manual_seed(seed)
                model = mlp(784, 10)
                methods[name](task, model)
                scores.append(100 * (model(task.test[0]).argmax(1) == task.test[1]).float().mean().item())
            cells.append(f"{mean(scores):.1f}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(METHODS, __doc__)
