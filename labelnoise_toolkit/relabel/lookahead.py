"""Steering by the thesis's meta-gradient, on the whole model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._arrays import check_count
from .._devices import send
from .._distributed import from_first_rank
from .._models import call, evaluating, to_model
from .._state import State, is_set, unset
from ..meta.features import Reading
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedBatch, TrustedSet
from ..meta.values import Clock, face_value
from .config import RelabelConfig
from .gaussian_process import Prediction
from .steering import MOST_READ, Steering, TrustedReading, joined_readings
lazy from ..meta.unroll import step_response  # it imports higher

_STEEPEST = 100.0  # nats
_WORST_LOSS = 2  # times that of guessing
_NEGLIGIBLE = 1e-3  # of the largest tensor's gradient; a smaller one may be rounding error, and is not scaled up fully
_LEAST_ROWS, _MOST_ROWS = 8, 64  # in a trusted gradient; else as many as in the user's batch
_BATCH_DIVISOR = 4  # the user's activations are alive, so a pass of the model takes only a quarter of their batch


class LookAhead(Steering):
    """Moves each label the way that would lower the trusted loss after the next training step.

    A step on cross-entropy changes the weights by ``P J' (y - p)``, where ``y`` is a row's soft label, ``J`` the
    Jacobian of its logits and ``P`` how the optimizer scales a gradient. So, with ``g`` the trusted gradient after the
    step, the trusted loss falls fastest if ``y`` moves along ``J (-P g)``: the *slope* of the row's logits when the
    weights go down the trusted gradient. One direction serves every row, and its slopes take one forward pass::

        move  <-  (1 - leak) * move - rate * P g(teacher + move)
        slope  =  logits(teacher + move) - logits(teacher)

    Each half of the trusted rows keeps its own move, and the pool weighs it on the other half. Training rows get the
    slope of the mean move. A move starts again from zero if it has diverged: if it is longer than the weights, or its
    trusted loss is twice that of guessing.

    Args:
        trusted: The verified rows.
        config: The constants.
        optimizer: If given, ``higher`` unrolls its step to find ``P``. Otherwise the step is SGD, with a learning rate
            for each weight tensor that gives them all the same root mean square.
        every: Steps between trusted gradients.
    """

    method, stands_alone = "lookahead", False
    saved = (*Steering.saved, "moves", "refreshes")

    def __init__(self, trusted: TrustedSet, config: RelabelConfig, optimizer: Any, every: int) -> None:
        super().__init__(trusted)
        self.halves, self.config = trusted.split(len(trusted) // 2), config
        self.optimizer, self.every = optimizer, check_count(every, "every", 1)
        self.moves, self.refreshes = unset(), 0  # a row for each half, with all trainable weights side by side

    @property
    def is_ready(self) -> bool:
        return is_set(self.moves)

    def follow(self, teacher: Teacher, like: Tensor, clock: Clock) -> None:
        if self.is_ready and clock.step % self.every:
            return
        if not self.is_ready:
            self._start(teacher, like)
        turn, half = divmod(self.refreshes, 2)
        size, move = min(max(len(like), _LEAST_ROWS), _MOST_ROWS), self.moves[half]
        at_once = max(math.ceil(len(like) / _BATCH_DIVISOR), _LEAST_ROWS)
        batches = list(self.halves[half].batches(turn * size, size, at_once, like.shape[1]))
        weights = _moved(teacher, move)
        loss, gradients = self._trusted_gradient(teacher, weights, batches, like)
        gradient, direction = (_joined(part, move) for part in (gradients, self._scaled(teacher, gradients)))
        # Polyak's rate: to first order it removes a set share of the loss, whatever the model's scale.
        step = direction.mul_(self.config.lookahead_step * loss / (gradient @ direction))
        move.mul_(1 - self.config.lookahead_leak).sub_(from_first_rank(step.nan_to_num_(0, 0, 0)))
        # That rate has no bound where the gradient is small and the loss is not, as in an untrained BatchNorm net.
        # A move that has broken the model never comes back, since the loss sets the length of its next step.
        longest = torch.stack([teacher.weights[name].norm().to(move) for name in weights]).norm()
        chance = sum(len(rows.true) for rows in batches) * math.log(like.shape[1])
        move.mul_(from_first_rank(((loss < _WORST_LOSS * chance) & (move.norm() < longest)).to(move)))
        self.refreshes += 1

    def refit(self, teacher: Teacher, batch_size: int, like: Tensor) -> TrustedReading:
        readings = []
        for half, other_move in zip(self.halves, self.moves.flip(0)):
            for batch in half.batches(0, MOST_READ // 2, batch_size, like.shape[1]):
                inputs = to_model(batch.inputs, teacher.reader.model)
                logits = teacher.read(inputs).logits.to(like)
                readings.append((batch.labels, [logits, _slope(teacher, inputs, logits, other_move)]))
        labels, (logits, slopes) = joined_readings(readings, like)
        return TrustedReading(labels, logits, Prediction(slopes, torch.zeros_like(slopes)))

    def scores(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor) -> Prediction:
        slopes = _slope(teacher, inputs, reading.logits.to(given), self.moves.mean(0))
        return Prediction(slopes, torch.zeros_like(slopes))

    def _start(self, teacher: Teacher, like: Tensor) -> None:
        if not (count := sum(teacher.weights[name].numel() for name in teacher.trainable())):
            raise ValueError(
                'steering="lookahead" moves a copy of the trainable weights, but the model has none, or they are '
                "sharded by FSDP. Leave steering= out."
            )
        self.moves = like.new_zeros(2, count)

    def _trusted_gradient(
        self, teacher: Teacher, weights: State, batches: list[TrustedBatch], like: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The rows' summed cross-entropy, and its gradient less the part that an offset for each class would remove.

        The pool sets those offsets. Left in, they would be most of the gradient of a small sample.
        """
        model, true = teacher.reader.model, face_value(send(torch.cat([rows.true for rows in batches]), like), like)
        inputs = [to_model(rows.inputs, model) for rows in batches]
        with _differentiable(teacher, weights):
            with torch.no_grad():  # the mean error is needed before the first batch's backward pass
                seen = [call(model, part).to(like) for part in inputs]
            scores = self.sharpness * torch.cat(seen) + (self.offset if is_set(self.offset) else 0)
            errors = scores.softmax(1) - true
            for part, own in zip(inputs, (self.sharpness * (errors - errors.mean(0))).split(list(map(len, seen)))):
                logits = call(model, part)
                # Unlike autograd.grad, this passes through reentrant checkpoints. It reaches only our own copies.
                logits.backward(own.to(logits))
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights.values()]
        return -(true * scores.log_softmax(1)).nan_to_num().sum(), gradients

    def _scaled(self, teacher: Teacher, gradients: list[Tensor]) -> list[Tensor]:
        """``P g``."""
        if self.optimizer is None:
            sizes = [gradient.square().mean().sqrt() for gradient in gradients]
            least = _NEGLIGIBLE * torch.stack([size.to(sizes[0]) for size in sizes]).max()
            return [gradient / size.maximum(least.to(size)) for gradient, size in zip(gradients, sizes)]
        return step_response(self.optimizer, list(teacher.trainable().values()), gradients)


def _moved(teacher: Teacher, move: Tensor) -> State:
    weights = {name: teacher.weights[name] for name in teacher.trainable()}
    parts = move.split([weight.numel() for weight in weights.values()])
    return {name: weight + part.view(weight.shape).to(weight) for (name, weight), part in zip(weights.items(), parts)}


def _joined(tensors: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([tensor.flatten().to(like) for tensor in tensors])


def _slope(teacher: Teacher, inputs: Any, logits: Tensor, move: Tensor) -> Tensor:
    """A masked class, whose logit is infinite, has none."""
    with teacher.worn(_moved(teacher, move)):
        change = (teacher.reader.read(inputs).logits.to(logits) - logits).nan_to_num_(0, 0, 0)
        change.clamp_(-_STEEPEST, _STEEPEST)
    return change - change.mean(1, keepdim=True)


@contextmanager
def _differentiable(teacher: Teacher, weights: State) -> Iterator[None]:
    """Run the model as the teacher does, but with gradients for these weights alone."""
    model = teacher.reader.model
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase) and module.training]
    with (
        evaluating(model),
        torch.enable_grad(),
        teacher.worn({name: weight.requires_grad_() for name, weight in weights.items()}),
        teacher.reader.precision(),
        torch.compiler.set_stance("force_eager"),
    ):
        for module in recurrent:  # cuDNN has no backward pass in eval mode
            module.training = True
        yield
