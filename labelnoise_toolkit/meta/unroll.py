"""Differentiate through one step of an optimizer, with ``higher``."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore", SyntaxWarning)  # higher's source has one, shown whenever it is compiled
    import higher

type TrustedGradient = Callable[[list[Tensor]], Sequence[Tensor | None]]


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


def checked_optimizer(optimizer: Any, model: nn.Module) -> torch.optim.Optimizer:
    """The user's optimizer, out of Lightning's or accelerate's wrapper, if it can be unrolled and trains ``model``."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if type(optimizer) not in _UNROLLED or any(group["maximize"] for group in optimizer.param_groups):
        raise TypeError(
            f"The look-ahead can unroll torch's SGD, Adam and AdamW when they minimise, not this "
            f"{type(optimizer).__name__}. Leave optimizer= out, for a plain SGD step."
        )
    if not set(weights_of(optimizer)) & set(model.parameters()):
        raise ValueError("optimizer holds none of the model's parameters. Pass the one that trains it.")
    return optimizer


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@torch.enable_grad()
def step_response(optimizer: torch.optim.Optimizer, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
    """``P g``: the derivative of ``-<g, stepped weights>`` with respect to the gradient that the optimizer is given.

    It is taken where that gradient is ``g`` too, which is where the labels are being steered. A weight that the
    optimizer does not hold gets zeros. Neither the weights nor the optimizer change.
    """
    given = {weight: gradient.detach().requires_grad_() for weight, gradient in zip(weights, gradients)}
    held = weights_of(optimizer)
    copies = [weight.detach().to(given.get(weight, weight)).requires_grad_(weight in given) for weight in held]
    loss = sum((given[weight] * copy).sum() for weight, copy in zip(held, copies) if weight in given)
    stepped = _UNROLLED[type(optimizer)](optimizer, held).step(loss, params=copies)
    new, wanted = zip(*((new, -given[weight].detach()) for weight, new in zip(held, stepped) if weight in given))
    return list(torch.autograd.grad(new, list(given.values()), wanted, materialize_grads=True))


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
