"""Print the time of a step as a multiple of a plain one, its memory, how both scale, and the other calls' times."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from ..models import DEVICE
from . import calls, peers, steps
from .loop import CASES

PARTS: dict[str, Callable[[], Iterator[str]]] = {
    **{name: partial(steps.times, name) for name in CASES},
    **{part.__name__: part for part in (steps.memory, steps.scale, steps.webvision_size, peers.peers, calls.others)},
}

_ON_REQUEST = ("webvision_size", "classifier", *["resnet50"] * (DEVICE == "cpu"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "classifier"], help=f"default: all but {_ON_REQUEST}")
    parser.add_argument("--data", type=Path, default="data", help="for classifier, as in python -m benchmarks")
    parser.add_argument("--cache", type=Path, default="runs/cache", help="likewise")
    args = parser.parse_args()
    PARTS["classifier"] = partial(peers.classifier, args.data, args.cache)
    torch.set_flush_denormal(True)
    for name in args.only or [name for name in PARTS if name not in _ON_REQUEST]:
        for line in PARTS[name]():
            print(f"{name}: {line}", flush=True)
