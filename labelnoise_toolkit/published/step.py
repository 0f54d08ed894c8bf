"""The step that the thesis's two algorithms share: the meta-gradient of a batch's soft labels, and their loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._arrays import check_count, check_positive
from .._compat import borrowed, has_reentrant_checkpoint
from .._devices import send
from .._distributed import world_size
from .._models import call, private_rng, to_model
from ..meta.trusted import TrustedSet
from ..meta.unroll import checked_optimizer, meta_gradient, weights_of
from ..meta.values import Clock, Targets

_VERIFIED_LOGIT = 10.0  # as the thesis starts a given label; its loss is infinite on a one-hot one


@dataclass(frozen=True, kw_only=True)
class PublishedTargets(Targets):
    """Targets with the thesis's loss. Their logarithms are kept, since the probabilities can underflow."""

    log_probs: Tensor

    def with_probs(self, probs: Tensor, rows: Tensor) -> Targets:
        log_probs = (_VERIFIED_LOGIT * probs).log_softmax(1).where(rows[:, None], self.log_probs)
        return replace(self, probs=log_probs.exp(), log_probs=log_probs)

    def mix(self, shares: Tensor) -> Targets:
        raise ValueError("as_published has no mixup. Use the plain constructor.")

    def row_losses(self, logits: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """``KL(f || y) + H(f) = -sum f log y``. As in the authors' code, it is averaged over the classes."""
        losses = -(logits.softmax(1) * self.log_probs.to(logits)).mean(1) * self.weight.to(logits)
        return losses if class_weights is None else losses * (self.probs.to(logits) @ class_weights)


def label_targets(label_logits: Tensor) -> Targets:
    log_probs = label_logits.log_softmax(1)
    weight = torch.ones_like(log_probs[:, 0])
    return PublishedTargets(log_probs.exp(), weight, weight.sum(), log_probs=log_probs)


class LookAhead:
    """Takes one virtual step of the whole model on ``KL(f || y)``, through ``higher``, and tests it on trusted rows.

    It is due on the first call after warm-up, and then once in ``every`` calls.
    """

    def __init__(
        self, model: nn.Module, trusted: TrustedSet | None, alpha: float, optimizer: Any, every: int = 1
    ) -> None:
        if trusted is None:
            raise ValueError("as_published needs trusted rows. Without any, use the plain constructor.")
        self.model, self.trusted = model, trusted
        self.optimizer = None if optimizer is None else checked_optimizer(optimizer, model)
        self.alpha, self.every = check_positive(alpha, "alpha"), check_count(every, "every", 1)
        self._rehearsed = False
        _refuse_several_processes()

    def is_due(self, clock: Clock) -> bool:
        return (clock.step - clock.warmup_steps) % self.every == 0

    def rehearse(self, inputs: Any, like: Tensor) -> None:
        """Look ahead once and keep nothing, so that a model that cannot do it is refused before the warm-up."""
        if self._rehearsed:
            return
        try:
            self.gradient(inputs, torch.zeros_like(like), 0)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"as_published cannot take its look-ahead step on this model ({error}). It needs second derivatives of "
                "every layer. Replace the layer that lacks them, or use the plain constructor."
            ) from error
        self._rehearsed = True

    def gradient(self, inputs: Any, label_logits: Tensor, step: int) -> Tensor:
        """The gradient of the trusted loss after the virtual step, with respect to ``label_logits``.

        The training pass is repeated, without autocast or compilation and on kernels that have second derivatives.
        """
        _refuse_several_processes()
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not trainable:
            raise ValueError("The model has no trainable parameters, so there is no step to look ahead to.")
        optimizer = self.optimizer or torch.optim.SGD(trainable, self.alpha)
        weights, labels = weights_of(optimizer), label_logits.detach().requires_grad_()
        rows, classes = labels.shape
        trusted = next(self.trusted.batches(step // self.every * rows, rows, rows, classes))

        def trusted_gradient(stepped: list[Tensor]) -> Sequence[Tensor | None]:
            with borrowed(self.model, dict(zip(weights, stepped))):
                logits = call(self.model, to_model(trusted.inputs, self.model))
                loss = F.cross_entropy(logits.to(labels), send(trusted.true, labels))
                found = iter(torch.autograd.grad(loss, [w for w in stepped if w.requires_grad], allow_unused=True))
            return [next(found) if weight.requires_grad else None for weight in stepped]

        with (
            torch.compiler.set_stance("force_eager"),
            borrowed(self.model, {}),
            private_rng(step),
            _plain_kernels(self.model),
        ):
            logits = call(self.model, to_model(inputs, self.model))
            if has_reentrant_checkpoint(logits):
                raise ValueError("as_published cannot see through reentrant checkpoints. Pass use_reentrant=False.")
            log_probs = logits.to(labels).log_softmax(1)
            divergence = (log_probs.exp() * (log_probs - labels.log_softmax(1))).mean()
            return meta_gradient(labels, divergence, weights, optimizer, trusted_gradient)


def _refuse_several_processes() -> None:
    if world_size() > 1:
        raise ValueError(
            "as_published runs in one process only: its look-ahead would see one rank's share of the batch. "
            "Use the plain constructor."
        )


@contextmanager
def _plain_kernels(model: nn.Module) -> Iterator[None]:
    """Fused attention and the vendors' RNNs lack second derivatives."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    before = cudnn.enabled, mkldnn.enabled
    try:
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            cudnn.enabled = mkldnn.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cudnn.enabled, mkldnn.enabled = before
