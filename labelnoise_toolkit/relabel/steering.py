"""What `Relabeller` asks of a way to steer by trusted rows."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._distributed import from_first_rank
from .._state import Stateful, unset
from ..meta.features import Reading
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedLabels, TrustedSet
from ..meta.values import Clock, TrustedTerm, Units
from .gaussian_process import Prediction

MOST_READ = 1024  # trusted rows in one refit; larger sets take turns
LEAST_BATCH = 32  # trusted rows in a pass of the model, however small the user's batches are


class TrustedReading(NamedTuple):
    """Trusted rows' labels, on the host, and what was said of the first of them, which were never trained on.

    Attributes:
        logits: The teacher's.
        left_out: The steering's class scores for each row, made without that row.
    """

    labels: TrustedLabels
    logits: Tensor
    left_out: Prediction


class Steering(Stateful):
    """Turns trusted rows into class scores for any input. The pool then decides how much those count.

    Attributes:
        method: The name under which state is saved.
        stands_alone: Whether the scores predict the class by themselves, or are a change to the teacher's logits.
        sharpness: The factor on the teacher's logits that suits the trusted rows best.
        offset: The log of each class's share among trusted rows over its share among training rows. It is added to
            the logits in a trusted loss, so that a skewed set does not pass its shares on to the model.
    """

    method: ClassVar[str]
    stands_alone: ClassVar[bool]
    saved: ClassVar[tuple[str, ...]] = ("sharpness", "offset")

    def __init__(self, trusted: TrustedSet) -> None:
        super().__init__()
        self.rows, self.has_given = len(trusted), trusted.take(0, 2).given is not None
        self.sharpness, self.offset = torch.ones((), dtype=torch.float32), unset()

    @property
    def is_ready(self) -> bool:
        """Whether it has scores to give."""
        raise NotImplementedError

    def follow(self, teacher: Teacher, like: Tensor, clock: Clock) -> None:
        """Called on every step, with the batch's logits."""

    def refit(self, teacher: Teacher, batch_size: int, like: Tensor) -> TrustedReading:
        raise NotImplementedError

    def calibrate(self, sharpness: Tensor, trusted_shares: Tensor, class_shares: Tensor) -> None:
        self.sharpness, self.offset = sharpness, (trusted_shares / class_shares).log()

    def scores(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor) -> Prediction:
        """For inputs that the teacher read as ``reading``, and their labels at face value."""
        raise NotImplementedError

    def learn(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor, clock: Clock) -> None:
        """Called on a training batch, before its `scores` are asked for."""

    def draw(self, teacher: Teacher, units: Units, rows: int, clock: Clock) -> TrustedTerm | None:
        """The trusted rows to train on, if any, beside a batch that has ``rows`` rows over all processes."""
        return None


def joined_readings(
    batches: list[tuple[TrustedLabels, list[Tensor]]], like: Tensor
) -> tuple[TrustedLabels, list[Tensor]]:
    """Join batches' labels, and what the model made of them, which all processes then share."""
    labels, outputs = zip(*batches)
    true, given, place = (None if column[0] is None else torch.cat(column).cpu() for column in zip(*labels))
    assert true is not None
    return TrustedLabels(true, given, place), [from_first_rank(torch.cat(column).to(like)) for column in zip(*outputs)]
