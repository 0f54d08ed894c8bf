"""Print the time of a step as a multiple of a plain one, its memory, how both scale, and the other calls' times."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from ..models import DEVICE
from . import calls, steps
from .loop import CASES

PARTS: dict[str, Callable[[], Iterator[str]]] = {
    **{name: partial(steps.times, name) for name in CASES},
    **{part.__name__: part for part in (steps.memory, steps.scale, steps.webvision_size, calls.peers, calls.others)},
}

if __name__ == "__main__":
    usual = [name for name in PARTS if name != "webvision_size" and (name != "resnet50" or DEVICE == "cuda")]
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=usual, help="default: all but webvision_size, and resnet50 on a CPU"
    )
    torch.set_flush_denormal(True)
    for name in parser.parse_args().only:
        for line in PARTS[name]():
            print(f"{name}: {line}", flush=True)
