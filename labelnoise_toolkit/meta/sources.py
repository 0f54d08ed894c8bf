"""The thesis's two sources of soft labels: a table of free logits, and a linear network."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._arrays import UNLABELLED, check_positive
from .._criterion import Batch, merge_repeats
from .encoder import SlowEncoder
from .table import LabelTable


class TableSource:
    """MSLG: free logits for each row, started at ``K`` times the given label and moved by plain descent."""

    def __init__(self, table: LabelTable, beta: float, K: float) -> None:
        self.table, self.beta, self.K = table, check_positive(beta, "beta", zero=True), check_positive(K, "K")

    def start(self, labels: Tensor, like: Tensor) -> Tensor:
        """The bank stores each row's change from this."""
        ones = (labels[:, None] != UNLABELLED).to(like) * self.K
        return torch.zeros_like(like).scatter_(1, labels[:, None].clamp(min=0), ones)

    def logits(self, batch: Batch) -> Tensor:
        self.table.allocate(batch.logits)
        return self.start(batch.target, batch.logits) + self.table.read(batch.index, batch.logits)

    def descend(self, batch: Batch, logits: Tensor, gradient: Tensor) -> Tensor:
        # A row that occurs twice gets the sum of its gradients.
        change = -self.beta * merge_repeats(batch.index, gradient, total=True)
        change = change.where(change.isfinite().all(), 0)
        self.table.write(batch.index, self.table.read(batch.index, logits) + change)
        return logits + change

    def label(self, inputs: Any) -> Tensor:
        raise NotImplementedError("A table has labels for its own rows only.")


class NetworkSource:
    """MetaLabelNet: one linear layer, trained by Adam, on the features of the model as it was after warm-up."""

    def __init__(self, state: dict[str, Tensor], encoder: SlowEncoder, lr: float, weight_decay: float) -> None:
        self.state, self.encoder = state, encoder
        self.lr, self.weight_decay = check_positive(lr, "beta"), check_positive(weight_decay, "weight_decay", zero=True)

    def logits(self, batch: Batch) -> Tensor:
        state = self.state
        self._input = _with_bias(self.encoder.read(batch)[-1]).to(state.get("net.weight", batch.logits))
        if "net.weight" not in state:
            shape = self._input.shape[1], batch.logits.shape[1]
            uniform = 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
            state["net.weight"] = (uniform / math.sqrt(shape[0] - 1)).to(batch.logits)  # as nn.Linear starts
            state["net.mean"], state["net.square"] = (torch.zeros_like(state["net.weight"]) for _ in range(2))
            state["net.steps"] = batch.logits.new_zeros(())
        return (self._input @ state["net.weight"]).to(batch.logits)

    def descend(self, batch: Batch, logits: Tensor, gradient: Tensor) -> Tensor:
        state, features = self.state, self.__dict__.pop("_input")
        gradient = features.T @ gradient.to(features) + self.weight_decay * state["net.weight"]
        steps = state["net.steps"] + 1
        mean, square = state["net.mean"].lerp(gradient, 0.1), state["net.square"].lerp(gradient.square(), 0.001)
        weight = state["net.weight"] - self.lr * mean / (1 - 0.9**steps) / ((square / (1 - 0.999**steps)).sqrt() + 1e-8)
        finite = gradient.square().isfinite().all()
        for key, value in {"net.steps": steps, "net.mean": mean, "net.square": square, "net.weight": weight}.items():
            state[key] = value.where(finite, state[key])
        return (features @ state["net.weight"]).to(logits)

    def label(self, inputs: Any) -> Tensor:
        views, logits = self.encoder.compute(inputs)
        weight = self.state.get("net.weight")
        return logits.float() if weight is None else _with_bias(views[-1]).to(weight) @ weight


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1)
