"""Adam on one tensor, written out so that a step that is not finite is skipped without a wait."""

from torch import Tensor


def adam_step(state: tuple[Tensor, ...], gradient: Tensor, lr: float, weight_decay: float) -> tuple[Tensor, ...]:
    """The next ``(weight, mean, square, steps)``, at torch's default betas and epsilon."""
    weight, mean, square, steps = state
    gradient, steps = gradient + weight_decay * weight, steps + 1
    mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.001)
    weight = weight - lr * mean / (1 - 0.9**steps) / ((square / (1 - 0.999**steps)).sqrt() + 1e-8)
    finite = gradient.square().isfinite().all()
    return tuple(new.where(finite, old) for new, old in zip((weight, mean, square, steps), state))
