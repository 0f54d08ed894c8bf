"""SoftLabelBank with one ingredient removed, or with the meta step added. It patches the toolkit's internals."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from labelnoise_toolkit import SoftLabelBank
from labelnoise_toolkit.meta.lookahead import meta_gradient

from .accuracy import Method, Task, bank, main


class WithMetaStep:
    """After each call, move the batch's soft labels along the meta-gradient of a look-ahead on the last layer.

    The look-ahead trains a residual layer, started at zero, on whitened features. The label step is divided by the
    size of its gradient, so that it has no units.
    """

    def __init__(self, criterion: SoftLabelBank) -> None:
        self.criterion, self.calls = criterion, 0

    def __call__(self, logits: Tensor, target: Tensor, inputs: Tensor, index: Tensor) -> Tensor:
        inner = self.criterion
        loss = inner(logits, target, inputs=inputs, index=index)
        if inner._trusted is None or inner.step <= inner.warmup_steps:
            return loss
        if self.calls % 16 == 0:
            rows = inner._trusted.take(0, len(inner._trusted))
            (*_, features), self.logits = inner._reader.compute(rows.inputs)
            covariance, self.mean, self.true = features.T.cov(), features.mean(0), rows.true
            variances, axes = torch.linalg.eigh(covariance)
            self.whiten = axes / (variances + variances.mean()).sqrt()
            self.features = (features - self.mean) @ self.whiten
        self.calls += 1
        features = (inner._reader.compute(inputs)[0][-1] - self.mean) @ self.whiten
        stored = inner._table.read(index, logits)
        labels = stored.clamp(min=1e-12).log().requires_grad_()
        residual = torch.zeros(features.shape[1], logits.shape[1], requires_grad=True)

        def trusted_gradient(stepped: list[Tensor]) -> tuple[Tensor, ...]:
            return torch.autograd.grad(F.cross_entropy(self.logits + self.features @ stepped[0], self.true), stepped)

        train_loss = F.cross_entropy(logits.detach() + features @ residual, labels.softmax(1))
        gradient = meta_gradient(labels, train_loss, [residual], torch.optim.SGD([residual], 1.0), trusted_gradient)
        step = 0.1 * gradient / gradient.square().mean().sqrt().clamp(min=1e-20)
        inner._table.write(index, (labels.detach() - step).softmax(1) * stored.sum(1, keepdim=True))
        return loss


def patched(changes: dict[str, Any], columns: int = 3) -> Method:
    def method(task: Task, model: nn.Module) -> None:
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(patch(f"labelnoise_toolkit.meta.{name}", value))
            bank(task, model, columns)

    return method


NO_PULL = {"dials._PULL": 0.0, "dials._TRUSTING_PULL": 0.0}
NO_OWN = {"dials._OWN_SHARE": 0.01, "dials._TRUSTING_OWN_SHARE": 0.01}
VARIANTS: dict[str, Method] = {
    "default": bank,
    "meta_step_added": partial(bank, wrap=WithMetaStep),
    "no_given_column": partial(bank, columns=2),
    "last_view_only": patched({"features._MAX_VIEWS": 1}),
    "live_features": patched({"encoder.SlowEncoder.compute": lambda self, inputs: self.reader.compute(inputs)}),
    "untrusted": partial(bank, columns=0),
    "untrusted_no_pull": patched(NO_PULL, 0),
    "untrusted_no_own_prediction": patched(NO_OWN, 0),
}

if __name__ == "__main__":
    main(VARIANTS, __doc__)
