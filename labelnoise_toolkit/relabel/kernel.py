"""Steering by a Gaussian process on the teacher's features, and by training on some of the trusted rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._compat import borrowed, has_reentrant_checkpoint, is_sharded, weights_behind
from .._devices import send
from .._distributed import rank, world_size
from .._models import call, map_tensors, private_rng, to_model
from .._state import is_set
from .._weighting import Weighting
from ..meta.features import FeatureReader, Reading
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedBatch, TrustedLabels, TrustedSet
from ..meta.values import Clock, TrustedTerm, Units, face_value
from .config import RelabelConfig
from .gaussian_process import GaussianProcess, Prediction
from .steering import MOST_READ, Steering, TrustedReading, joined_readings

_LEAST_CALIBRATION = 64
_LEAST_BATCH = 8  # BatchNorm needs a few rows
_TRAINING_PERIOD, _BATCH_DIVISOR = 4, 4  # a quarter batch every fourth step bounds the time and memory that it takes


class KernelSteering(Steering):
    """All trusted rows feed the Gaussian process. Half, up to ``calibration_rows``, are never trained on.

    Once training on the others has begun, only those weigh the evidence, since the model looks better than it is on
    the rest.

    Tokens and pixels are too many for a Gaussian process, so it is left out for them.
    """

    method, stands_alone = "default", True
    saved = (*Steering.saved, "reads", "position")

    def __init__(self, trusted: TrustedSet, config: RelabelConfig) -> None:
        super().__init__(trusted)
        count = min(max((len(trusted) + 1) // 2, _LEAST_CALIBRATION), config.calibration_rows, MOST_READ)
        self.trains = config.trusted_weight > 0 and len(trusted) - count >= _LEAST_BATCH
        self.calibration, self.rest = trusted.split(count)
        self.process, self.weight = GaussianProcess(config), config.trusted_weight
        self.reads = self.position = 0

    @property
    def is_ready(self) -> bool:
        return is_set(self.process.duals)

    def refit(self, teacher: Teacher, batch_size: int, like: Tensor) -> TrustedReading:
        room = MOST_READ - len(self.calibration)
        first, rest = (
            [self._read(batch, teacher) for batch in rows.batches(start, count, batch_size, like.shape[1])]
            for rows, start, count in ((self.calibration, 0, MOST_READ), (self.rest, self.reads * room, room))
        )
        self.reads += 1
        labels, (logits, *features) = joined_readings(first + rest, like)
        left_out = _no_scores(logits)
        if features:
            given = None if labels.given is None else face_value(send(labels.given, like), like)
            left_out = self.process.fit(features, face_value(send(labels.true, like), like), given)
        untrained = slice(sum(len(part.true) for part, _ in first) if self.position else None)
        return TrustedReading(labels, logits[untrained], Prediction(*(term[untrained] for term in left_out)))

    def _read(self, batch: TrustedBatch, teacher: Teacher) -> tuple[TrustedLabels, list[Tensor]]:
        batch = batch.thinned(min(self.rows, MOST_READ))
        reading = teacher.read(to_model(batch.inputs, teacher.reader.model))
        return batch.labels, [reading.logits, *reading.features]

    def scores(self, teacher: Teacher, inputs: Any, reading: Reading, given: Tensor) -> Prediction:
        return self.process.predict(reading.features, given) if reading.features else _no_scores(given)

    def draw(self, teacher: Teacher, units: Units, rows: int, clock: Clock) -> TrustedTerm | None:
        model, logits = teacher.reader.model, units.logits
        if (
            clock.warming_up
            or clock.step % _TRAINING_PERIOD
            or not (self.trains and is_set(self.offset))
            or is_sharded(model)
        ):
            return None
        ranks = world_size()
        size = min(max(rows // _BATCH_DIVISOR // ranks, _LEAST_BATCH), len(self.rest))
        start, self.position = self.position + size * rank(), self.position + size * ranks
        frozen: set[Tensor] = set()
        if ranks > 1:  # DistributedDataParallel expects one gradient for each weight that made the logits, and no other
            if has_reentrant_checkpoint(logits):
                return None
            frozen = set[Tensor](model.parameters()) - weights_behind(logits)
        batch = next(self.rest.batches(start, size, size, logits.shape[1]))
        weight = self.weight * ranks / max(rows, size * ranks)
        if units.positions is not None:
            weight *= units.positions.shape[0] / max(len(logits), 1)
        return TrustedTerm(batch, weight, self.offset, frozenset(frozen), start)


def _no_scores(like: Tensor) -> Prediction:
    return Prediction(torch.zeros_like(like), torch.zeros_like(like))


def trusted_loss(term: TrustedTerm, reader: FeatureReader, weighting: Weighting) -> Tensor:
    """The model runs in its own mode, on copies of its buffers and with a private random stream."""
    model = reader.model
    inputs = map_tensors(_finite, to_model(term.rows.inputs, model))
    with (
        borrowed(model, {weight: weight.detach() for weight in term.frozen}),
        private_rng(term.seed),
        reader.precision(),
        torch.compiler.set_stance("force_eager"),
    ):
        logits = call(model, inputs)
    true = term.rows.true.to(logits.device, non_blocking=logits.is_cuda)
    logits, classes = logits.to(term.offset) + term.offset, weighting.of_classes(term.offset)
    return term.weight * F.cross_entropy(logits, true, classes, reduction="sum", label_smoothing=weighting.smoothing)


def _finite(inputs: Tensor) -> Tensor:
    """One bad trusted row must not spoil the user's weights."""
    return inputs.nan_to_num() if inputs.is_floating_point() else inputs
