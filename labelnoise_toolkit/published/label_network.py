"""MetaLabelNet: Algorithm 3 of Algan's thesis."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._arrays import check_positive
from .._state import State, is_set, under, unset
from ..meta.adam import adam_step
from ..meta.method import Method
from ..meta.migration import teacher_entries
from ..meta.teacher import Teacher
from ..meta.values import Clock, Examples, Targets, Units, plain_targets
from .step import LookAhead, label_targets


class LabelNetwork(Method):
    """One linear layer, trained by Adam, on the features of the model as it was after warm-up."""

    name = "as published"
    saved = ("weight", "mean", "square", "steps")

    def __init__(self, look_ahead: LookAhead, teacher: Teacher, lr: float, weight_decay: float) -> None:
        super().__init__()
        self.look_ahead, self.teacher = look_ahead, teacher
        self.lr, self.weight_decay = check_positive(lr, "beta"), check_positive(weight_decay, "weight_decay", zero=True)
        self.weight, self.mean, self.square, self.steps = unset(), unset(), unset(), unset()

    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        self.look_ahead.rehearse(examples.inputs, units.logits)
        if clock.warming_up:
            return plain_targets(units)
        self.teacher.start(clock.step)
        features = _with_bias(self.teacher.read(examples.inputs).features[-1])
        if not is_set(self.weight):
            self._start(features.shape[1], units.logits)
        features = features.to(self.weight)
        if self.look_ahead.is_due(clock):
            logits = (features @ self.weight).to(units.logits)
            gradient = features.T @ self.look_ahead.gradient(examples.inputs, logits, clock.step).to(features)
            state = self.weight, self.mean, self.square, self.steps
            self.weight, self.mean, self.square, self.steps = adam_step(state, gradient, self.lr, self.weight_decay)
        return label_targets((features @ self.weight).to(units.logits))

    def label_inputs(self, inputs: Any, labels: Tensor | None) -> Tensor:
        reading = self.teacher.read(inputs)
        if not is_set(self.weight):
            return reading.logits.float().softmax(1)
        return (_with_bias(reading.features[-1]).to(self.weight) @ self.weight).softmax(1)

    def migrated(self, old: State) -> State:
        return teacher_entries(old) | under(old, "net.")

    def _start(self, width: int, like: Tensor) -> None:
        uniform = 2 * torch.rand(width, like.shape[1], generator=torch.Generator().manual_seed(0)) - 1
        self.weight = (uniform / math.sqrt(width - 1)).to(like)  # as nn.Linear starts
        self.mean, self.square = torch.zeros_like(self.weight), torch.zeros_like(self.weight)
        self.steps = like.new_zeros(())


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1)
