"""Train on a few trusted rows now and then, inside the user's own backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._criterion import Batch
from .._distributed import rank, world_size
from .._models import borrowed, call, graph_nodes, is_sharded, private_rng, to_model
from .features import FeatureReader
from .trusted import TrustedBatch, TrustedSet

_LEAST_ROWS = 512  # fewer are memorised in a few visits
_LEAST_PERIOD = 12  # steps between half batches, which bounds their share of the time
_VISITS = 4  # the most for a row in a warm-up's length; with more, the trusted head would be fitted to memorised rows
_WEIGHT = 1.5

Gradient = Callable[[Tensor], list[Tensor | None]]


class Rehearsal:
    """Gives a loss term whose value is 0 and whose gradient is that of cross-entropy on half a batch of trusted rows.

    Soft labels pass on only what the heads can see in the features; this lets trusted rows shape the features. The
    pass runs last in the backward pass, when the user's activations are freed, and its gradient joins theirs before
    any accumulation, so that loss scaling and DistributedDataParallel see one ordinary gradient.
    """

    def __init__(self, state: dict[str, Tensor], reader: FeatureReader, trusted: TrustedSet, warmup_steps: int) -> None:
        self.state, self.reader, self.trusted, self.warmup_steps = state, reader, trusted, warmup_steps

    def term(self, batch: Batch, rows: int, step: int) -> Tensor | None:
        """None on most steps. ``rows`` is the batch size over all ranks."""
        due, position = self.state["rehearsal_count"].tolist() if "rehearsal_count" in self.state else (0, 0)
        ranks, model = world_size(), self.reader.model
        size = max(min(rows // 2, len(self.trusted)) // ranks, 2)  # BatchNorm needs two rows
        if step < due or len(self.trusted) < _LEAST_ROWS:
            return None
        period = max(_LEAST_PERIOD, self.warmup_steps * size * ranks // (_VISITS * len(self.trusted)))
        self.state["rehearsal_count"] = torch.tensor([step + period, position + size * ranks])
        nodes = graph_nodes(batch.logits)
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        if ranks > 1:  # DistributedDataParallel counts the others as ready without us, and refuses to count one twice
            reached = {getattr(node, "variable", None) for node in nodes}
            weights = [weight for weight in weights if weight in reached]
        spread_out = any(type(node).__name__ == "GatherBackward" for node in nodes)  # DataParallel's whole batch
        if not (nodes and weights) or spread_out or is_sharded(model):
            return None
        start, classes = position + size * rank(), batch.logits.shape[1]
        trusted = next(self.trusted.batches(start, size, size, classes if batch.checked else None))
        term = _Deferred.apply(partial(self._gradient, weights, trusted, start), batch.logits.new_zeros(()), *weights)
        term.grad_fn._set_sequence_nr(0)  # of the nodes that are ready, autograd runs the lowest number last
        return term

    def _gradient(self, weights: list[Tensor], trusted: TrustedBatch, seed: int, scale: Tensor) -> list[Tensor | None]:
        model, wanted = self.reader.model, set(weights)
        stand_ins: Any = {weight: weight.detach().requires_grad_(weight in wanted) for weight in model.parameters()}
        with (
            torch.enable_grad(),
            borrowed(model, stand_ins),
            private_rng(seed),
            torch.compiler.set_stance("force_eager"),
        ):
            with self.reader.precision():
                logits = call(model, to_model(trusted.inputs, model))
            loss = F.cross_entropy(logits.to(scale), trusted.true.to(scale.device, non_blocking=scale.is_cuda))
            if loss.requires_grad:
                loss.backward(_WEIGHT * scale)
        grads = (stand_ins[weight].grad for weight in weights)
        # One bad trusted row must not spoil the user's weights.
        return [grad if grad is None or grad.is_sparse else grad.nan_to_num_(0, 0, 0) for grad in grads]


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Gradient, zero: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradient = gradient
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, *scales: Tensor) -> Any:
        return None, None, *ctx.gradient(scales[0].detach())
