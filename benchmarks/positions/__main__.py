"""MetaLabelNet beside plain training and fine-tuning, on tokens, pixels and multi-label data."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from labelnoise_toolkit import MetaLabelNet

from .fashion import multi_label, pixels
from .task import Task
from .tokens import tokens

TASKS = {task.__name__: task for task in (tokens, pixels, multi_label)}
_RISING_SHARE = 0.05  # of the steps, in which the learning rate climbs before its cosine
_TUNING_EPOCHS, _TUNING_LR_SCALE = 5, 0.3
_SORTED_BATCHES = 4


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    if logits.shape == target.shape:
        return F.binary_cross_entropy_with_logits(logits, target)
    return F.cross_entropy(logits.flatten(0, -2), target.flatten())


def _batches(y: Tensor, size: int) -> list[Tensor]:
    """Shuffled, but with rows of like length together."""
    lengths, groups = (y >= 0).flatten(1).sum(1), torch.randperm(len(y)).split(_SORTED_BATCHES * size)
    batches = [batch for group in groups for batch in group[lengths[group].argsort()].split(size)]
    return [batches[place] for place in torch.randperm(len(batches))]


def fit(task: Task, model: nn.Module, x: Tensor, y: Tensor, criterion: nn.Module | None = None) -> nn.Module:
    optimizer = torch.optim.AdamW(model.train().parameters(), task.lr, fused=True)
    steps = task.epochs * math.ceil(len(y) / task.batch)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_RISING_SHARE * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for _ in range(task.epochs):
        for index in _batches(y, task.batch):
            logits, target = model(x[index]), y[index]
            loss = cross_entropy(logits, target) if criterion is None else criterion(logits, target, x[index], index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return model


def trained(task: Task, seed: int, clean: bool) -> Iterator[tuple[str, nn.Module]]:
    def fresh() -> nn.Module:
        torch.manual_seed(seed)
        return task.build()

    x, labels = task.train.x, task.train.true if clean else task.train.given
    yield "Plain training", (model := fit(task, fresh(), x, labels))
    forms: dict[str, TensorDataset | None] = {"`MetaLabelNet`": None}
    if not clean:
        tuning = replace(task, epochs=_TUNING_EPOCHS, lr=_TUNING_LR_SCALE * task.lr)
        yield "Then fine-tuned on trusted rows", fit(tuning, model, task.trusted.x, task.trusted.true)
        forms["`MetaLabelNet`, trusted rows"] = TensorDataset(*task.trusted)
    for title, trusted in forms.items():
        model = fresh()
        yield title, fit(task, model, x, labels, MetaLabelNet(model, trusted, multi_label=task.multi_label))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.positions", description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, default="data", help="as in python -m benchmarks")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--clean", action="store_true", help="train on the true labels")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    figures = defaultdict(list)
    for seed in arguments.seeds:
        torch.manual_seed(seed)
        task = TASKS[arguments.task](arguments.data, seed)
        for title, model in trained(task, seed, arguments.clean):
            with torch.no_grad():
                logits = torch.cat([model.eval()(part) for part in task.test.x.split(64)])
            figures[title].append((task.score(logits, task.test.true), cross_entropy(logits, task.test.true).item()))
    for title, runs in figures.items():
        scores, losses = zip(*runs)
        print(f"| {title} | {mean(scores):.1f} ({mean(losses):.3f}) |", *(f"{score:.1f}" for score in scores))


if __name__ == "__main__":
    main()
