"""The thesis's Algorithms 2 (MSLG) and 3 (MetaLabelNet), which are one step with two sources of soft labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._arrays import check_positive
from .._criterion import Batch
from .._distributed import world_size
from .._models import borrowed, call, private_rng, to_model
from .lookahead import check_optimizer, meta_gradient
from .trusted import TrustedSet


class LabelSource(Protocol):
    def logits(self, batch: Batch) -> Tensor:
        """The batch's label logits."""

    def descend(self, batch: Batch, logits: Tensor, gradient: Tensor) -> Tensor:
        """Follow the meta-gradient of those logits, unless it is not finite, and give the new ones."""

    def label(self, inputs: Any) -> Tensor: ...


class PublishedStep:
    """Look ahead on the whole model, move the soft labels, and train on KL(f || label) plus entropy.

    As in the authors' code, both terms are averaged over classes as well as rows.
    """

    name = "as published"

    def __init__(
        self, model: nn.Module, trusted: TrustedSet | None, source: LabelSource, alpha: float, optimizer: Any
    ) -> None:
        if trusted is None:
            raise ValueError("as_published needs trusted rows. Without any, use the plain constructor.")
        if optimizer is not None:
            optimizer = getattr(optimizer, "optimizer", optimizer)  # Lightning's and accelerate's wrappers
            check_optimizer(optimizer)
            if not set(_weights_of(optimizer)) & set(model.parameters()):
                raise ValueError("optimizer holds none of the model's parameters. Pass the one that trains it.")
        self.model, self.trusted, self.source, self.optimizer = model, trusted, source, optimizer
        self.alpha = check_positive(alpha, "alpha")
        self._refuse_several_processes()

    def _refuse_several_processes(self) -> None:
        if world_size() > 1:
            raise ValueError(
                "as_published runs in one process only: its look-ahead would see one rank's share of the batch. "
                "Use the plain constructor."
            )

    def metrics(self) -> dict[str, float]:
        return {}

    def label(self, inputs: Any, given: Tensor | None) -> Tensor:
        return self.source.label(inputs).softmax(1)

    def losses(self, batch: Batch, step: int) -> Tensor:
        self._refuse_several_processes()
        logits = self.source.logits(batch)
        with private_rng(step), torch.compiler.set_stance("force_eager"):
            gradient = self._gradient(batch, logits.requires_grad_(), step)
        with torch.no_grad():
            logits = self.source.descend(batch, logits.detach(), gradient)
        # KL(f || y) + H(f) = -sum f log y
        return -(batch.logits.softmax(1) * logits.log_softmax(1)).mean(1)

    def _gradient(self, batch: Batch, labels: Tensor, step: int) -> Tensor:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not weights:
            raise ValueError("The model has no trainable parameters, so there is no step to look ahead to.")
        optimizer = self.optimizer or torch.optim.SGD(weights, self.alpha)
        weights = _weights_of(optimizer)
        rows, classes = labels.shape
        trusted = next(self.trusted.batches(step * rows, rows, rows, classes))
        inputs = to_model(trusted.inputs, self.model)

        def trusted_gradient(stepped: list[Tensor]) -> Sequence[Tensor | None]:
            with borrowed(self.model, dict(zip(weights, stepped))):
                loss = F.cross_entropy(call(self.model, inputs).to(labels), trusted.true.to(labels.device))
                found = iter(torch.autograd.grad(loss, [w for w in stepped if w.requires_grad], allow_unused=True))
            return [next(found) if weight.requires_grad else None for weight in stepped]

        def through(logits: Tensor) -> Tensor:
            log_probs = logits.log_softmax(1)
            divergence = (log_probs.exp() * (log_probs - labels.log_softmax(1))).mean()
            return meta_gradient(labels, divergence, weights, optimizer, trusted_gradient)

        # The thesis uses one forward pass for the virtual and the real step. Where that pass was made in low
        # precision, or by kernels with no second derivative, it is repeated with plain ones.
        with borrowed(self.model, {}):
            if batch.output.dtype == weights[0].dtype and _twice_differentiable(batch.logits):
                return through(batch.logits)
            with _second_order_kernels(self.model):
                logits = call(self.model, to_model(batch.inputs, self.model))
                if "CheckpointFunctionBackward" in _node_names(logits):
                    raise ValueError("as_published cannot see through reentrant checkpoints. Pass use_reentrant=False.")
                return through(logits.to(labels))


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _node_names(output: Tensor) -> set[str]:
    seen, stack = set(), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {type(node).__name__ for node in seen}


def _twice_differentiable(logits: Tensor) -> bool:
    """Whether the graph is free of fused attention, cuDNN RNNs, casts, and code that torch did not write."""
    names = _node_names(logits) - {"AccumulateGrad"}
    # torch's own nodes end in a digit; compiled regions, checkpoints and custom functions do not.
    return bool(names) and all(
        name[-1].isdigit() and not any(part in name for part in ("Attention", "CudnnRnn", "ToCopy")) for name in names
    )


@contextmanager
def _second_order_kernels(model: nn.Module) -> Iterator[None]:
    cudnn = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = cudnn and not any(isinstance(m, nn.RNNBase) for m in model.modules())
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
