"""Share the trusted rows between their jobs: evidence, calibration and training."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._compat import borrowed, has_reentrant_checkpoint, is_sharded, weights_behind
from .._distributed import from_first_rank, rank, world_size
from .._models import call, map_tensors, private_rng, to_model
from .._state import Stateful, is_set, unset
from ..meta.features import FeatureReader
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedSet
from ..meta.values import Clock, TrustedTerm
from .config import RelabelConfig

MOST_READ = 1024  # in one refit; larger sets take turns
_LEAST_CALIBRATION = 64
_LEAST_BATCH = 8  # BatchNorm needs a few rows
_TRAINING_PERIOD, _BATCH_DIVISOR = 4, 4  # a quarter batch every fourth step bounds the time and memory that it takes


class TrustedReading(NamedTuple):
    """The teacher's view of trusted rows, whose labels stay on the host. The first ``untrained`` can calibrate."""

    features: list[Tensor]
    logits: Tensor
    true: Tensor
    given: Tensor | None
    untrained: int


class TrustedRows(Stateful):
    """All trusted rows feed the Gaussian process. Half, up to ``calibration_rows``, are never trained on.

    Those are the ones that weigh the evidence, since the model would look better than it is on the others.
    """

    saved = ("reads", "position", "offset")

    def __init__(self, trusted: TrustedSet, config: RelabelConfig) -> None:
        super().__init__()
        count = min(max((len(trusted) + 1) // 2, _LEAST_CALIBRATION), config.calibration_rows, MOST_READ)
        self.trains = config.trusted_weight > 0 and len(trusted) - count >= _LEAST_BATCH
        self.calibration, self.rest = trusted.split(count)
        self.weight = config.trusted_weight
        self.reads = self.position = 0
        self.offset = unset()

    def __len__(self) -> int:
        return len(self.calibration) + len(self.rest)

    def read(self, teacher: Teacher, batch_size: int, like: Tensor) -> TrustedReading:
        room, classes = MOST_READ - len(self.calibration), like.shape[1]
        readings, labels = [], []
        for rows, start, count in (self.calibration, 0, MOST_READ), (self.rest, self.reads * room, room):
            for batch in rows.batches(start, count, batch_size, classes):
                reading = teacher.read(to_model(batch.inputs, teacher.reader.model))
                readings.append([reading.logits, *reading.features])
                labels.append([batch.true] if batch.given is None else [batch.true, batch.given])
        self.reads += 1
        logits, *features = (from_first_rank(torch.cat(column).to(like)) for column in zip(*readings))
        true, *given = (torch.cat(column).cpu() for column in zip(*labels))
        untrained = len(self.calibration) if self.trains else len(true)
        return TrustedReading(features, logits, true, given[0] if given else None, untrained)

    def match_shares(self, trusted_shares: Tensor, class_shares: Tensor) -> None:
        """Logit adjustment, so that a trusted set with other class shares does not pass them on to the model."""
        self.offset = (trusted_shares / class_shares).log()

    def draw(self, model: nn.Module, logits: Tensor, rows: int, clock: Clock) -> TrustedTerm | None:
        """The trusted rows to train on beside a batch that has ``rows`` rows over all processes; mostly none."""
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
        return TrustedTerm(batch, weight, self.offset, frozenset(frozen), start)


def trusted_loss(term: TrustedTerm, reader: FeatureReader) -> Tensor:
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
    return term.weight * F.cross_entropy(logits.to(term.offset) + term.offset, true, reduction="sum")


def _finite(inputs: Tensor) -> Tensor:
    """One bad trusted row must not spoil the user's weights."""
    return inputs.nan_to_num() if inputs.is_floating_point() else inputs
