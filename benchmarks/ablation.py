"""SoftLabelBank with one setting of its `RelabelConfig` changed at a time, on a small MLP and Fashion-MNIST."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import nn

from labelnoise_toolkit import RelabelConfig, SoftLabelBank

from .datasets.task import Rows
from .methods import METHODS, Method
from .runner import Workplace, execute
from .settings import Run, Settings
from .trainer import Trainer

_CLEAN = Settings("fashion", "mlp", 24, 0.03, rows=5000, trusted=500)
TASKS = {"clean": _CLEAN} | {noise: replace(_CLEAN, noise=noise) for noise in ("uniform60", "feature40")}

# For each form of trusted rows: the changes to try. Each turns a part off, or nearly.
NONE, GIVEN, PAIRS, LOOKAHEAD = "none", "`(x, y, given)`", "`(x, y)`", "`(x, y, given)`, look-ahead"
CHANGES: dict[str, list[dict[str, Any]]] = {
    NONE: [
        {},
        {"held_out_share": 0},
        {"significance": 0},
        {"boost_scale": 1},
        {"lag": 0.02},
        {"anchor_share": 1},
        {"remove_boost": False},
        {"sharpening": 0},
        {"heavy_noise": 1e-3},
        {"balance_classes": False},
    ],
    GIVEN: [
        {},
        {"gain_scale": 100},
        {"kernel_noise": 0.01},
        {"linear_kernel": 0},
        {"local_kernel": 0},
        {"calibration_rows": 8},
        {"trusted_weight": 0},
    ],
    PAIRS: [{}, {"bias_scale": 1000}],
    LOOKAHEAD: [{}, {"lookahead_step": 1e-3}, {"lookahead_leak": 1}],
}


def train(form: str, config: RelabelConfig, trainer: Trainer) -> nn.Module:
    model, trusted = trainer.model(), trainer.trusted
    rows = None if form == NONE else (Rows(trusted.x, trusted.y) if form == PAIRS else trusted).dataset()
    steering: Any = "lookahead" if form == LOOKAHEAD else "kernel"
    criterion = SoftLabelBank(model, rows, trainer.train.y, steering=steering, config=config)
    return trainer.fit("main", model, trainer.train, criterion)


def print_row(form: str, method: Method, place: Workplace, seeds: int) -> None:
    cells = []
    for settings in TASKS.values():
        runs = (execute(Run(settings, form + method.title, seed), place, method) for seed in range(seeds))
        records = [record for record in runs if record]
        cells.append([mean(record[figure] for record in records) for figure in ("accuracy", "log_loss")])
    cells.append([mean(column) for column in zip(*cells)])
    print(f"| {form} | {method.title} |", " | ".join(f"{a:.1f} ({b:.2f})" for a, b in cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="as in python -m benchmarks")
    parser.add_argument("--cache", type=Path, default="runs/cache", help="likewise")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    place = Workplace(arguments.data, arguments.cache)
    torch.set_flush_denormal(True)
    print("| Trusted rows | Change |", " | ".join(TASKS), "| Mean |")
    print_row("none", METHODS["plain"], place, arguments.seeds)
    print_row("any", METHODS["early_fine_tune"], place, arguments.seeds)
    for form, changes in CHANGES.items():
        for change in changes:
            title = ", ".join(f"`{name}={value}`" for name, value in change.items()) or "**The default**"
            method = Method(title, partial(train, form, RelabelConfig(**change)))
            print_row(form, method, place, arguments.seeds)


if __name__ == "__main__":
    main()
