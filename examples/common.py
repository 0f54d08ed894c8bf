"""The ordinary loop, model and command line that the image examples share."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import trange

BATCH = 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments(description: str | None, *, rows: int, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", default="data", help="the data folder; downloads go there")
    parser.add_argument("--rows", type=int, default=rows, help="training rows to use")
    parser.add_argument("--epochs", type=int, default=epochs, help="passes over them")
    parser.add_argument("--seed", type=int, default=0, help="for the noise, the weights and the batches")
    return parser.parse_args()


def conv_net(images: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for before, after in ((images.shape[1], 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    width = 64 * (images.shape[2] // 8) ** 2
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 10))
    return model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def cross_entropy(logits: Tensor, target: Tensor, **_: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, target)


def flip_and_shift(images: Tensor) -> Tensor:
    images = images.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3))
    top, left, size = *torch.randint(5, (2,)).tolist(), images.shape[2]
    return nn.functional.pad(images, (2, 2, 2, 2), mode="reflect")[:, :, top : top + size, left : left + size]


def steps(rows: int, epochs: int) -> int:
    return epochs * (rows // BATCH)


def train(
    model: nn.Module,
    criterion: Callable[..., Tensor],
    x: Tensor,
    y: Tensor,
    epochs: int,
    augment: bool = False,
    lr: float = 2e-3,
) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps(len(x), epochs))
    model.train()
    for _ in trange(epochs, disable=None, leave=False):
        for index in torch.randperm(len(x)).tensor_split(len(x) // BATCH):
            inputs = flip_and_shift(x[index].to(DEVICE)) if augment else x[index].to(DEVICE)
            loss = criterion(model(inputs), y[index].to(DEVICE), inputs=inputs, index=index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return model


@torch.no_grad()
def report(name: str, model: nn.Module, x: Tensor, y: Tensor) -> None:
    predicted = torch.cat([model.eval()(part.to(DEVICE)).argmax(1).cpu() for part in x.split(256)])
    print(f"{name:>28}: {(predicted == y).float().mean():.1%} test accuracy", flush=True)
