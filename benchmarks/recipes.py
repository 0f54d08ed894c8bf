"""Common training recipes, with plain cross-entropy and with SoftLabelBank, on a small MLP and Fashion-MNIST."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import labelnoise_toolkit as lt
from examples import sources

from .trainer import augment

_ROWS, _EPOCHS, _BATCH, _LR = 5000, 30, 128, 2e-3
_NOISE_RATES = 0.0, 0.3
_TOPS = torch.tensor([0, 2, 4, 6])
_MIXING = torch.distributions.Beta(0.4, 0.4)
_HIDDEN_SHARE = 0.3  # of the pixels, in the second view
_NEIGHBOURS, _GRAPH_EPOCHS, _GRAPH_LR = 5, 200, 0.01  # an epoch is one batch

type Step = Callable[[nn.Module, lt.SoftLabelBank, Tensor, Tensor, Tensor], Tensor]


def one_call(model: nn.Module, criterion: lt.SoftLabelBank, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    return criterion(model(x), y, inputs=x, index=index)


def mixup(model: nn.Module, criterion: lt.SoftLabelBank, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    with torch.no_grad():
        unmixed = model(x)
    targets, eye = criterion.targets(unmixed, y, inputs=x, index=index), torch.eye(len(x))
    shares = eye.lerp(eye.roll(1, 0), _MIXING.sample())
    return criterion.loss(model(torch.tensordot(shares, x, 1)), targets.mix(shares))


def second_view(model: nn.Module, criterion: lt.SoftLabelBank, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    logits, strong = model(x), F.dropout(augment(x, (3,), 1), _HIDDEN_SHARE)
    targets = criterion.targets(logits, y, inputs=x, index=index)
    return (criterion.loss(logits, targets) + criterion.loss(model(strong), targets)) / 2


class OnNodes(nn.Module):
    """A graph network whose input is the numbers of the nodes that are wanted. Edges join the nearest pictures."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.neighbours = torch.cdist(x, x).topk(_NEIGHBOURS + 1, largest=False).indices[:, 1:]
        self.pooled = torch.cat([x, x[self.neighbours].mean(1)], 1)
        self.first, self.head = nn.Linear(2 * x.shape[1], 128), nn.Linear(256, 10)

    def forward(self, nodes: Tensor) -> Tensor:
        hidden = self.first(self.pooled).relu()
        return self.head(torch.cat([hidden[nodes], F.embedding_bag(self.neighbours[nodes], hidden)], 1))


@dataclass(frozen=True)
class Recipe:
    step: Step = one_call
    options: dict[str, Any] = field(default_factory=dict)
    binary: bool = False
    knows_noise: bool = False
    graph: bool = False


RECIPES = {
    "None": Recipe(),
    "Class weights": Recipe(options={"weight": torch.ones(10).index_fill(0, _TOPS, 3)}),
    "Label smoothing": Recipe(options={"label_smoothing": 0.1}),
    "Mixup": Recipe(mixup),
    "A second view": Recipe(second_view),
    "One logit": Recipe(binary=True),
    "A known T": Recipe(knows_noise=True),
    "A graph": Recipe(graph=True),
}


def run(recipe: Recipe, data: list[tuple[Tensor, Tensor]], rate: float, seed: int, ours: bool) -> tuple[float, float]:
    """Test accuracy and log loss. A criterion in eval mode is plain cross-entropy."""
    (x, true), (test_x, test) = ((x, torch.isin(y, _TOPS[:2]).long() if recipe.binary else y) for x, y in data)
    torch.manual_seed(seed)
    given, outputs = lt.UniformNoiser(rate, seed).corrupt(true), 1 if recipe.binary else 10
    epochs, batch, lr = _EPOCHS, _BATCH, _LR
    model: nn.Module = nn.Sequential(
        nn.Flatten(), nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, outputs)
    )
    if recipe.graph:  # the first half of the nodes have labels, and the others are the test
        model, (x, test_x), test = OnNodes(x.flatten(1)), torch.arange(_ROWS).chunk(2), true.chunk(2)[1]
        given, epochs, batch, lr = given[x], _GRAPH_EPOCHS, len(x), _GRAPH_LR
    known = lt.uniform_matrix(10, rate) if recipe.knows_noise else None
    criterion = lt.SoftLabelBank(model, None, given, transition=known, **recipe.options).train(ours)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for index in torch.randperm(len(x)).tensor_split(len(x) // batch):
            optimizer.zero_grad()
            recipe.step(model, criterion, x[index], given[index], index).backward()
            optimizer.step()
        schedule.step()
    logits = F.pad(model(test_x), (int(recipe.binary), 0))
    return 100 * (logits.argmax(1) == test).double().mean().item(), F.cross_entropy(logits, test).item()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="as in python -m benchmarks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    train, test = (sources.fashion_mnist(arguments.data, part) for part in (True, False))
    data = [(F.avg_pool2d(x, 2), y) for x, y in ((train[0][:_ROWS], train[1][:_ROWS]), test)]
    print("| Recipe |", *(f"{rate:.0%} wrong: plain | ours |" for rate in _NOISE_RATES))
    for name in arguments.only:
        cells = (
            [run(RECIPES[name], data, rate, seed, ours) for seed in range(arguments.seeds)]
            for rate in _NOISE_RATES
            for ours in (False, True)
        )
        print(f"| {name} |", *("{:.1f} ({:.2f}) |".format(*map(mean, zip(*runs))) for runs in cells), flush=True)


if __name__ == "__main__":
    main()
