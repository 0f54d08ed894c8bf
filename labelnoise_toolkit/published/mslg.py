"""Meta Soft Label Generation: Algorithm 2 of Algan's thesis."""

import torch
from torch import Tensor

from .._arrays import check_positive
from .._rows import RowTable, merge_repeats
from .._state import State
from ..meta.method import Method
from ..meta.values import Clock, Examples, Targets, Units, face_value, plain_targets
from .step import LookAhead, label_targets


class MSLG(Method):
    """Free label logits for each row, started at ``K`` times the given label and moved by plain descent."""

    name = "as published"

    def __init__(self, look_ahead: LookAhead, changes: RowTable, beta: float, K: float) -> None:
        super().__init__()
        self.look_ahead, self.changes = look_ahead, changes  # the table holds how far each row has moved
        self.beta, self.K = check_positive(beta, "beta", zero=True), check_positive(K, "K")

    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        self.look_ahead.rehearse(examples.inputs, units.logits)
        if clock.warming_up:
            return plain_targets(units)
        assert examples.index is not None
        moved = self.changes.read(examples.index, units.logits)
        logits = self.K * face_value(units.labels, moved) + moved
        if not self.look_ahead.is_due(clock):
            return label_targets(logits)
        gradient = self.look_ahead.gradient(examples.inputs, logits, clock.step)
        change = -self.beta * merge_repeats(examples.index, gradient, total=True)  # repeats add their gradients
        change = change.where(change.isfinite().all(), 0)
        self.changes.write(examples.index, moved + change)
        return label_targets(logits + change)

    def label_rows(self, index: Tensor, labels: Tensor, like: Tensor) -> Tensor:
        given = face_value(labels, like)
        return torch.softmax(self.K * given + self.changes.read(index, like), 1)

    def migrated(self, old: State) -> State:
        return {"changes.values": old["bank"]} if "bank" in old else {}
