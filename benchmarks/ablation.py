"""SoftLabelBank with one ingredient removed, or with the meta step added. It patches the toolkit's internals."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from labelnoise_toolkit.meta.lookahead import meta_gradient
from torch import Tensor, nn
from torch.nn import functional as F

from labelnoise_toolkit import SoftLabelBank

from .datasets.task import Rows
from .methods import EARLY, Method
from .presets import PRESETS
from .runner import Workplace, execute
from .settings import Run
from .trainer import Trainer


class WithMetaStep(nn.Module):
    """After each call, move the batch's soft labels along the meta-gradient of a look-ahead on the last layer.

    The look-ahead trains a residual layer, started at zero, on whitened features. The label step is divided by the
    size of its gradient, so that it has no units.
    """

    def __init__(self, criterion: SoftLabelBank) -> None:
        super().__init__()
        self.criterion, self.calls = criterion, 0

    def forward(self, logits: Tensor, target: Tensor, inputs: Tensor, index: Tensor, **_: Any) -> Tensor:
        inner = self.criterion
        loss = inner(logits, target, inputs=inputs, index=index)
        if inner._trusted is None or inner.step <= inner.warmup_steps:
            return loss
        if self.calls % 16 == 0:
            rows = inner._trusted.take(0, len(inner._trusted))
            views, self.logits = inner._reader.compute(rows.inputs)
            features = views[-1]
            covariance, self.mean, self.true = features.T.cov(), features.mean(0), rows.true
            variances, axes = torch.linalg.eigh(covariance)
            self.whiten = axes / (variances + variances.mean()).sqrt()
            self.features = (features - self.mean) @ self.whiten
        self.calls += 1
        features = (inner._reader.compute(inputs)[0][-1] - self.mean) @ self.whiten
        stored = inner._table.read(index, logits)
        labels = stored.clamp(min=1e-12).log().requires_grad_()
        residual = features.new_zeros(features.shape[1], logits.shape[1], requires_grad=True)

        def trusted_gradient(stepped: list[Tensor]) -> tuple[Tensor, ...]:
            return torch.autograd.grad(F.cross_entropy(self.logits + self.features @ stepped[0], self.true), stepped)

        train_loss = F.cross_entropy(logits.detach() + features @ residual, labels.softmax(1))
        gradient = meta_gradient(labels, train_loss, [residual], torch.optim.SGD([residual], 1.0), trusted_gradient)
        step = 0.1 * gradient / gradient.square().mean().sqrt().clamp(min=1e-20)
        inner._table.write(index, (labels.detach() - step).softmax(1) * stored.sum(1, keepdim=True))
        return loss


def variant(trainer: Trainer, changes: dict[str, Any] | None = None, columns: int = 3, meta: bool = False) -> nn.Module:
    model, trusted = trainer.model(), trainer.trusted
    rows = {3: trusted.dataset(), 2: Rows(trusted.x, trusted.y).dataset(), 0: None}[columns]
    with ExitStack() as stack:
        for name, value in (changes or {}).items():
            stack.enter_context(patch(f"labelnoise_toolkit.meta.{name}", value))
        bank = SoftLabelBank(model, rows, trainer.train.y, warmup_steps=trainer.warmup_steps(EARLY))
        return trainer.fit("main", model, trainer.train, WithMetaStep(bank) if meta else bank)


TASKS = {"mlp": ("uniform80", "feature40"), "cifar10-small": ("feature40",)}
VARIANTS: dict[str, dict[str, Any]] = {
    "With trusted rows": {},
    "A meta step added": {"meta": True},
    "No training on trusted rows": {"changes": {"rehearsal.Rehearsal.term": lambda *_: None}},
    "Trusted rows as `(x, y)`": {"columns": 2},
    "The last layer's features only": {"changes": {"features._MAX_VIEWS": 1}},
    "Live features, no slow copy": {"changes": {"encoder.is_sharded": lambda _: True}},
    "Without trusted rows": {"columns": 0},
    "And no pull term": {"columns": 0, "changes": {"dials._PULL": 0.0, "dials._WEAK_PULL": 0.0}},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="as in python -m benchmarks")
    parser.add_argument("--cache", type=Path, default="runs/cache", help="likewise")
    place = Workplace(**vars(parser.parse_args()))
    torch.set_flush_denormal(True)
    tasks = {f"{preset}, {name}": PRESETS[preset].columns[name] for preset, names in TASKS.items() for name in names}
    print("| Variant |", " | ".join(tasks), "|")
    for title, options in VARIANTS.items():
        method = Method(title, partial(variant, **options))
        records = (execute(Run(settings, title, 0), place, method) for settings in tasks.values())
        print(f"| {title} |", " | ".join(f"{record['accuracy']:.1f}" for record in records if record), "|", flush=True)
