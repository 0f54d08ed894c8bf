"""`MetaLabelNet`'s look-ahead: a small network that the meta-gradient trains."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._distributed import gather_rows
from .._state import Stateful, is_set, unset
from ..meta.adam import adam_step
from ..meta.features import Reading
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedSet
from ..meta.values import Clock
from .config import RelabelConfig
from .gaussian_process import Prediction, direction
from .lookahead import LookAhead

_HIDDEN = 64
_LEARNING_RATE = 0.01
_INPUT_LENGTH = 4.0  # of the standardised features, beside a one-hot label of length 1
_PACE = 0.05  # of the features' running mean and variance
_TRAINING_PERIOD = 2  # steps; each lesson takes a forward pass of the model


class LabelNetwork(Stateful):
    """One hidden layer, from a row's features and given label to a change in its class scores.

    It takes Adam steps on ``|output - slope|^2``. That gradient is the meta-gradient, passed back through the network,
    plus a leak that stops the output from winding up. An unlabelled row has zeros for its label, and teaches it too.
    """

    saved = ("weight", "mean", "square", "steps", "centre", "variance")

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.mean, self.square, self.steps = unset(), unset(), unset(), unset()  # all layers in one
        self.centre, self.variance = unset(), unset()

    def forward(self, features: Tensor, given: Tensor) -> Tensor:
        if not is_set(self.weight):
            return torch.zeros_like(given)
        return self._run(self.weight, features.to(self.weight), given.to(self.weight)).to(given)

    def learn(self, features: Tensor, given: Tensor, slopes: Tensor) -> None:
        if not is_set(self.weight):
            self._start(features, given.shape[1])
        features, given, slopes = (rows.to(self.weight) for rows in (features, given, slopes))
        self.centre = self.centre.lerp(features.mean(0), _PACE)
        self.variance = self.variance.lerp((features - self.centre).square().sum(1).mean(), _PACE)
        with torch.enable_grad():
            weight = self.weight.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(F.mse_loss(self._run(weight, features, given), slopes), weight)
        state = self.weight, self.mean, self.square, self.steps
        self.weight, self.mean, self.square, self.steps = adam_step(state, gradient, _LEARNING_RATE, 0)

    def _run(self, weight: Tensor, features: Tensor, given: Tensor) -> Tensor:
        standard = (features - self.centre) * (_INPUT_LENGTH * self.variance.clamp(min=1e-6).rsqrt())
        inputs = F.pad(torch.cat([standard, given], 1), (0, 1), value=1)
        first, second = weight.tensor_split([inputs.shape[1]])
        return (inputs @ first).relu() @ second.T

    def _start(self, features: Tensor, classes: int) -> None:
        """The first layer starts as nn.Linear does, and the second at zero."""
        width = features.shape[1] + classes + 1
        uniform = 2 * torch.rand(width, _HIDDEN, generator=torch.Generator().manual_seed(0)) - 1
        self.weight = F.pad(uniform / width**0.5, (0, 0, 0, classes)).to(features)
        self.mean, self.square = torch.zeros_like(self.weight), torch.zeros_like(self.weight)
        self.steps, self.centre = features.new_zeros(()), features.mean(0)
        self.variance = features.var(0, correction=0).sum()


class NetworkLookAhead(LookAhead):
    """Rows get the label network's output in place of their slopes, so labelling one takes no second pass."""

    def __init__(self, trusted: TrustedSet, config: RelabelConfig, optimizer: Any, every: int) -> None:
        super().__init__(trusted, config, optimizer, every)
        self.network = LabelNetwork()

    def scores(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor) -> Prediction:
        scores = self.network(_features(reading, given), given)
        return Prediction(scores, torch.zeros_like(scores))

    def learn(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor, clock: Clock) -> None:
        if clock.step % _TRAINING_PERIOD == 0:
            slopes = super().scores(teacher, inputs, reading, given).shared
            rows, _ = gather_rows([_features(reading, given), given, slopes])
            if len(rows[0]):
                self.network.learn(*rows)


def _features(reading: Reading, like: Tensor) -> Tensor:
    return torch.cat([direction(layer.to(like)) for layer in reading.features], 1)
