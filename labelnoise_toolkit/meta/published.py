"""The thesis's Algorithms 2 (MSLG) and 3 (MetaLabelNet), which are one step with two sources of soft labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._arrays import check_positive
from .._criterion import Batch
from .._distributed import world_size
from .._models import borrowed, call, graph_nodes, private_rng, to_model
from .lookahead import TrustedGradient, check_optimizer, meta_gradient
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
        self.alpha, self._closed_form = check_positive(alpha, "alpha"), optimizer is None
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
        with torch.compiler.set_stance("force_eager"), borrowed(self.model, {}):
            gradient = self._gradient(batch, logits.requires_grad_(), step)
        with torch.no_grad():
            logits = self.source.descend(batch, logits.detach(), gradient)
        # KL(f || y) + H(f) = -sum f log y
        return -(batch.logits.softmax(1) * logits.log_softmax(1)).mean(1)

    def _gradient(self, batch: Batch, labels: Tensor, step: int) -> Tensor:
        weights: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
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

        def divergence(logits: Tensor) -> Tensor:
            log_probs = logits.to(labels).log_softmax(1)
            return (log_probs.exp() * (log_probs - labels.log_softmax(1))).mean()

        # The thesis uses one forward pass for the virtual and the real step. Where that pass was made in low
        # precision, or by kernels without the derivatives needed, it is repeated with plain ones.
        nodes = _node_names(batch.logits)
        reusable = batch.output.dtype == weights[0].dtype and _is_plain(nodes)
        if reusable and self._closed_form:
            with private_rng(step):
                gradient = self._by_forward_mode(batch, divergence(batch.logits), weights, trusted_gradient)
            if gradient is not None:
                return gradient
            self._closed_form = False
        with private_rng(step):
            if reusable and not any("Attention" in name or "CudnnRnn" in name for name in nodes):
                return meta_gradient(labels, divergence(batch.logits), weights, optimizer, trusted_gradient)
            with _plain_kernels(self.model):
                logits = call(self.model, to_model(batch.inputs, self.model))
                if "CheckpointFunctionBackward" in _node_names(logits):
                    raise ValueError("as_published cannot see through reentrant checkpoints. Pass use_reentrant=False.")
                return meta_gradient(labels, divergence(logits), weights, optimizer, trusted_gradient)

    def _by_forward_mode(
        self, batch: Batch, loss: Tensor, weights: list[Tensor], trusted_gradient: TrustedGradient
    ) -> Tensor | None:
        """For plain SGD, the gradient is ``alpha / (B C)`` times the derivative of f along the trusted gradient.

        That needs no second derivative. None if a kernel has no forward mode, or the pass cannot be repeated, as with
        dropout.
        """
        grads = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
        stepped = [weight.detach().sub(grad, alpha=self.alpha).requires_grad_() for weight, grad in zip(weights, grads)]
        del grads
        direction = trusted_gradient(stepped)
        with torch.no_grad(), forward_ad.dual_level(), _plain_kernels(self.model):
            duals = {w: forward_ad.make_dual(w.detach(), v) for w, v in zip(weights, direction) if v is not None}
            try:
                with borrowed(self.model, duals):
                    logits, slope = forward_ad.unpack_dual(call(self.model, batch.inputs))
            except NotImplementedError:
                return None
            if slope is None or not torch.allclose(logits, batch.logits, rtol=1e-4, atol=1e-4, equal_nan=True):
                return None
            probs = logits.softmax(1)
            return self.alpha / logits.numel() * probs * (slope - (probs * slope).sum(1, keepdim=True))


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _node_names(output: Tensor) -> set[str]:
    return {type(node).__name__ for node in graph_nodes(output)}


def _is_plain(nodes: set[str]) -> bool:
    """torch's own nodes end in a digit; compiled regions, reentrant checkpoints and custom functions do not."""
    return bool(nodes) and all(name[-1].isdigit() and "ToCopy" not in name for name in nodes - {"AccumulateGrad"})


@contextmanager
def _plain_kernels(model: nn.Module) -> Iterator[None]:
    """Fused attention and the vendors' RNNs lack forward-mode or second derivatives."""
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
