"""The meta step: how a trusted loss, one training step from now, depends on today's soft labels."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore", SyntaxWarning)  # higher's source has one, shown whenever it is compiled
    import higher

TrustedGradient = Callable[[list[Tensor]], Sequence[Tensor | None]]


class _Adam(higher.optim.DifferentiableOptimizer):
    """torch's Adam and AdamW. higher has no AdamW, and its Adam puts epsilon elsewhere."""

    def _update(self, grouped_grads: list[list[Tensor | None]], **_: Any) -> None:
        for group, states, grads in zip(self.param_groups, self.state, grouped_grads):
            (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
            for position, (weight, grad) in enumerate(zip(group["params"], grads)):
                if grad is None:
                    continue
                if group["decoupled_weight_decay"]:
                    weight = weight * (1 - lr * decay)
                else:
                    grad = grad + decay * weight
                state = states[position]
                step = float(state.get("step", 0)) + 1  # in bfloat16, beta2**step would round to 1
                mean = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
                square = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad * grad
                if "max_exp_avg_sq" in state:
                    square = torch.maximum(square, state["max_exp_avg_sq"])
                # The clamp keeps the root's infinite slope at zero out of the meta-gradient.
                root = (square / (1 - beta2**step)).clamp(min=torch.finfo(square.dtype).tiny).sqrt()
                group["params"][position] = weight - lr * mean / (1 - beta1**step) / (root + group["eps"])


_UNROLLED = {torch.optim.SGD: higher.optim.DifferentiableSGD, torch.optim.Adam: _Adam, torch.optim.AdamW: _Adam}


def check_optimizer(optimizer: Any) -> None:
    if type(optimizer) not in _UNROLLED or any(group["maximize"] for group in optimizer.param_groups):
        raise TypeError(
            f"The look-ahead can unroll torch's SGD, Adam and AdamW when they minimise, not this "
            f"{type(optimizer).__name__}. Leave optimizer= out for the thesis's plain SGD step."
        )


def meta_gradient(
    labels: Tensor,
    train_loss: Tensor,
    weights: Sequence[Tensor],
    optimizer: torch.optim.Optimizer,
    trusted_gradient: TrustedGradient,
) -> Tensor:
    """The gradient, with respect to ``labels``, of the trusted loss after one step on ``train_loss``.

    ``trusted_gradient`` maps stepped weights to the trusted loss's gradient there. That pass has its own first-order
    graph, so only the training pass needs second derivatives, and activation checkpointing replays each pass with
    its own weights. Neither the weights nor the optimizer change.
    """
    stepped = _UNROLLED[type(optimizer)](optimizer, weights).step(train_loss, params=weights)
    direction = trusted_gradient([weight.detach().requires_grad_(weight.requires_grad) for weight in stepped])
    moved = [(new, grad) for new, old, grad in zip(stepped, weights, direction) if new is not old and grad is not None]
    return torch.autograd.grad([new for new, _ in moved], labels, [grad for _, grad in moved], retain_graph=True)[0]
