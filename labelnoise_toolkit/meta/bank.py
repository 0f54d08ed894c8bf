"""`SoftLabelBank`: a learned soft label for every training row."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._arrays import check_positive
from .._batch import Batch, check_range
from .._criterion import Reduction
from .._models import class_logits
from .._rows import RowTable, Storage
from .._state import State
from ..audit import Suspects, class_names
from ..relabel.annotators import VoteNoise
from ..relabel.choice import SteeringName, noise_model, relabeller
from ..relabel.config import RelabelConfig
from ..votes import Votes
from .criterion import MetaCriterion, refuse_relabel_options
from .given import GivenLabels, majority_of
from .trusted import TrustedSource
lazy from ..published.mslg import MSLG  # it imports higher
lazy from ..published.step import LookAhead

_GIB = 2**30
_FULL_PRECISION_GIB = 4
_BLOCK_ENTRIES = 2**22  # soft labels are worked out in blocks, since a whole bank may not fit twice


class SoftLabelBank(MetaCriterion):
    """Train on each row's posterior over its true class, as far as correcting is measured to help.

    Call it as ``criterion(model(x), y, inputs=x, index=i)``, with ``i`` from `IndexedDataset`. The bank keeps the
    model's opinion of every row, averaged over its visits. By default it takes no meta-gradient step. With
    ``steering="lookahead"`` it takes MSLG's, on this stable base; `as_published` is MSLG as the thesis has it.

    Args:
        model: The model that you train. It is never changed. With trusted rows, an average of its weights is kept.
        trusted: Verified rows outside the training and validation sets, or None: a Dataset or DataLoader of ``(x, y)``,
            of ``(x, y, given)`` if they were drawn from the noisy pool, or of mappings with ``"labels"`` and perhaps
            ``"given"``. Inputs must be as the model takes them.
        labels: The given class number of every training row, in the dataset's order; -100 for none. Or `Votes`, when a
            batch's target is its rows of their matrix, or of their ``majority``.
        warmup_steps: Training calls at the start in which no label is corrected. None are needed.
        steering: How trusted rows act. ``"kernel"`` is a Gaussian process on the model's features, and also trains on
            some of them. ``"lookahead"`` is the thesis's meta-gradient alone, which moves each row's label.
        optimizer: For the look-ahead: your SGD, Adam or AdamW, whose step ``higher`` then unrolls.
        every: For the look-ahead: the steps between trusted gradients, 8 by default.
        config: The method's constants.
        head: The layer whose input is the feature vector, or its name. By default, the one that made the logits.
        bank_device: Where the bank lives. By default with the logits; ``"cpu"`` saves device memory.
        max_gib: The largest table to accept; trusted rows add a second. Above 4 GiB it is held in half precision.
        transition: ``T[i, j] = P(label j | true class i)``, if you know it. By default it is estimated.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: A weight for each class, as in torch's cross-entropy on soft targets.
        label_smoothing: As in torch's cross-entropy.
    """

    def __init__(
        self,
        model: nn.Module,
        trusted: TrustedSource | None,
        labels: Any,
        *,
        warmup_steps: int = 0,
        steering: SteeringName = "kernel",
        optimizer: torch.optim.Optimizer | None = None,
        every: int | None = None,
        config: RelabelConfig | None = None,
        head: str | nn.Module | None = None,
        bank_device: str | torch.device | None = None,
        max_gib: float = 8.0,
        transition: Any = None,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(model, trusted, warmup_steps, head, reduction, weight, label_smoothing)
        self._votes = votes = labels if isinstance(labels, Votes) else None
        self.labels = GivenLabels(labels if votes is None else votes.majority)
        self.labels.least_classes = max(self.labels.least_classes, 0 if votes is None else int(votes.label.max()) + 1)
        self.max_gib = check_positive(max_gib, "max_gib")
        self._check_size(self.labels.least_classes)
        device = None if bank_device is None else torch.device(bank_device)
        self._storage = Storage(len(self.labels), device, min(_FULL_PRECISION_GIB, self.max_gib) * _GIB)
        noise = noise_model(config, transition, votes=votes)
        self._use(relabeller(self._reader, self._trusted, self._storage, config, steering, optimizer, every, noise))

    @classmethod
    def as_published(
        cls,
        model: nn.Module,
        trusted: TrustedSource,
        labels: Any,
        *,
        warmup_steps: int,
        alpha: float = 0.5,
        beta: float = 4000.0,
        K: float = 10.0,
        optimizer: torch.optim.Optimizer | None = None,
        every: int = 1,
        **options: Any,
    ) -> SoftLabelBank:
        """MSLG, the thesis's Algorithm 2, with its CIFAR-10 settings. It is slow, and can collapse at other settings.

        Args:
            model: As for the plain constructor.
            trusted: As for the plain constructor, but required.
            labels: As for the plain constructor. Of `Votes`, only the majority is read.
            warmup_steps: Training calls of plain cross-entropy at the start.
            alpha: The learning rate of the look-ahead's plain SGD step.
            beta: The learning rate of the label logits. A row's step is proportional to ``1 / (batch * classes)``.
            K: The starting logit of the given label.
            optimizer: Your SGD, Adam or AdamW, to look ahead with its settings and state in place of ``alpha``.
            every: The steps between look-aheads.
            **options: The plain constructor's other keywords, but for ``steering``, ``config`` and ``transition``.
        """
        refuse_relabel_options(options)
        criterion = cls(model, trusted, labels, warmup_steps=warmup_steps, **options)
        look_ahead = LookAhead(criterion._reader.model, criterion._trusted, alpha, optimizer, every)
        criterion._use(MSLG(look_ahead, RowTable(criterion._storage), beta, K))
        return criterion

    @property
    def soft_labels(self) -> Tensor:
        """A copy of every row's class probabilities. A row that has not been seen has its given label."""
        return torch.cat([probs.to(self._storage.device or probs.device) for probs, _ in self._blocks()])

    def suspects(self, *, classes: Any = None) -> Suspects:
        """Every labelled row that has not been verified, most suspect first. ``classes`` names the classes.

        A row that training has yet to reach is marked as not assessed, and has the mean confidence of the others.
        """
        self._require_learning()
        names, labels = class_names(classes, self._classes), self.labels
        parts = [
            (probs.argmax(1), probs.gather(1, given.clamp(min=0)[:, None])[:, 0]) for probs, given in self._blocks()
        ]
        index = torch.arange(len(labels), device=self.labels.values.device)
        suggested, support = (torch.cat(column) for column in zip(*parts))
        support = support.where(self.method.has_seen(index), torch.nan)
        return self._table(index, self.labels.values, suggested, support, names)

    def annotators(self) -> dict[str, NDArray[Any]]:
        """With `Votes`: each ``annotator``, their number of ``votes`` and their estimated ``accuracy``, as columns.

        The consensus labels are ``soft_labels.argmax(1)``.
        """
        self._require_learning()
        for part in self.modules():
            if isinstance(part, VoteNoise):
                return part.report()
        raise ValueError("This criterion has no model of annotators. Pass Votes as the plain constructor's labels.")

    def _read(self, output: Any, target: Tensor, inputs: Any, index: Any, sample_weight: Any = None) -> Batch:
        if self._votes is not None and isinstance(target, Tensor) and target.dim() == 2:
            target = majority_of(target, class_logits(output).shape[-1])
        return super()._read(output, target, inputs, index, sample_weight)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Soft and given labels."""
        labels, classes = self.labels.values, self._classes or self.labels.least_classes
        stored = next(part.values for part in self.modules() if isinstance(part, RowTable))
        like = labels.new_empty(0, classes, dtype=torch.promote_types(stored.dtype, torch.float32))
        for index in torch.arange(len(labels), device=labels.device).split(_BLOCK_ENTRIES // classes + 1):
            probs = self.method.label_rows(index, labels[index], like)
            yield self.verified.overrule(index, probs), labels[index]

    def _row_count(self) -> int:
        return len(self.labels)

    def _family(self) -> str:
        return "SoftLabelBank"

    def _index(self, batch: Batch) -> Tensor:
        return self.labels.locate(batch)

    def _check_setup(self, batch: Batch) -> None:
        check_range(self.labels.values, batch.logits.shape[1], "labels")
        self._check_size(batch.logits.shape[1])
        super()._check_setup(batch)

    def _check_size(self, classes: int) -> None:
        size = 2 * len(self.labels) * classes / _GIB
        if size > self.max_gib:
            raise ValueError(
                f"A bank of {len(self.labels):,} rows and {classes:,} classes takes {size:,.1f} GiB even in half "
                f"precision, over max_gib={self.max_gib:g}. Use MetaLabelNet, which stores nothing per row, or raise "
                "max_gib."
            )

    def _migrate(self, old: State) -> State:
        return {**super()._migrate(old), "labels.values": old["labels"]}
