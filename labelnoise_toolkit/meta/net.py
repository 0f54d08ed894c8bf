"""`MetaLabelNet`: a learned function from inputs to soft labels."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from .._arrays import check_count
from .._batch import Batch, binary_labels, check_range, read_index
from .._criterion import Reduction
from .._models import is_one_logit, to_model
from .._positions import Layout, Picked, Positions
from ..audit import Suspects, class_names
from ..data import ordered_batches, split_batch
from ..relabel.choice import SteeringName, noise_model, relabeller
from ..relabel.config import RelabelConfig
from .criterion import MetaCriterion, refuse_relabel_options
from .teacher import Teacher
from .trusted import TrustedSource
from .verdicts import Judged, judge, most_suspect
lazy from ..published.label_network import LabelNetwork  # it imports higher
lazy from ..published.step import LookAhead


class MetaLabelNet(MetaCriterion):
    """`SoftLabelBank`'s method with no bank: the model's opinion of a row comes from an average of its weights.

    It stores nothing per row, so it suits streams, and labels new inputs. Call it as
    ``criterion(model(x), y, inputs=x)``. Rows are told apart by their inputs, so if those are augmented pass
    ``index=i`` too, or memorisation goes unseen. By default it has no label network and takes no meta-gradient step.
    With ``steering="lookahead"`` it has both, on this stable base; `as_published` is the thesis's own algorithm.

    It also takes tokens and pixels: logits with extra dimensions, and a target with -100 for padding.

    Args:
        model: The model that you train. It is never changed; an average of its trainable weights is kept.
        trusted: Verified rows, as for `SoftLabelBank`, or None.
        warmup_steps: Training calls at the start in which no label is corrected. None are needed.
        multi_label: Whether logits and targets are both (batch, labels), as for ``BCEWithLogitsLoss``. Each label
            then has its own noise rates. -100 leaves one out of the loss.
        steering: How trusted rows act. ``"kernel"`` is a Gaussian process on the model's features, and also trains on
            some of them. ``"lookahead"`` is the thesis's meta-gradient alone, which trains a small label network.
        optimizer: For the look-ahead: your SGD, Adam or AdamW, whose step ``higher`` then unrolls.
        every: For the look-ahead: the steps between trusted gradients, 8 by default.
        config: The method's constants.
        head: The layer whose input is the feature vector, or its name. By default, the one that made the logits.
        transition: ``T[i, j] = P(label j | true class i)``, if you know it. By default it is estimated.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: A weight for each class, as in torch's cross-entropy on soft targets.
        label_smoothing: As in torch's cross-entropy.
    """

    def __init__(
        self,
        model: nn.Module,
        trusted: TrustedSource | None,
        *,
        warmup_steps: int = 0,
        multi_label: bool = False,
        steering: SteeringName = "kernel",
        optimizer: torch.optim.Optimizer | None = None,
        every: int | None = None,
        config: RelabelConfig | None = None,
        head: str | nn.Module | None = None,
        transition: Any = None,
        reduction: Reduction = "mean",
        weight: Any = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(model, trusted, warmup_steps, head, reduction, weight, label_smoothing, Layout(multi_label))
        noise = noise_model(config, transition, multi_label=multi_label)
        self._use(relabeller(self._reader, self._trusted, None, config, steering, optimizer, every, noise))

    @classmethod
    def as_published(
        cls,
        model: nn.Module,
        trusted: TrustedSource,
        *,
        warmup_steps: int,
        alpha: float = 0.5,
        beta: float = 1e-3,
        weight_decay: float = 1e-4,
        optimizer: torch.optim.Optimizer | None = None,
        every: int = 1,
        **options: Any,
    ) -> MetaLabelNet:
        """The thesis's Algorithm 3, with its CIFAR-10 settings. It is slow, and can collapse at other settings.

        Args:
            model: As for the plain constructor. Its weights after warm-up are kept as the feature extractor.
            trusted: As for the plain constructor, but required.
            warmup_steps: Training calls of plain cross-entropy at the start.
            alpha: The learning rate of the look-ahead's plain SGD step.
            beta: The learning rate of the label network's Adam.
            weight_decay: That Adam's weight decay.
            optimizer: Your SGD, Adam or AdamW, to look ahead with its settings and state in place of ``alpha``.
            every: The steps between look-aheads.
            **options: The plain constructor's other keywords, but for ``steering``, ``config`` and ``transition``.
        """
        refuse_relabel_options(options)
        criterion = cls(model, trusted, warmup_steps=warmup_steps, **options)
        look_ahead = LookAhead(criterion._reader.model, criterion._trusted, alpha, optimizer, every)
        criterion._use(LabelNetwork(look_ahead, Teacher(criterion._reader), beta, weight_decay))
        return criterion

    def soft_labels(self, inputs: Any, given: Any = None) -> Tensor:
        """Class probabilities for a batch of inputs, seen or new. Before training they are the model's own.

        Args:
            inputs: A batch, as the model takes it.
            given: The rows' noisy labels, if they have any. With many labels a row they are needed, and the result has
                their shape and then the classes, with zeros at the padding.
        """
        labels, positions = (None, None) if given is None else self._given(given)
        probs = self._posteriors(inputs, labels, positions)
        return probs if positions is None else positions.spread(probs)

    def suspects(
        self,
        loader: Iterable[Any] | Dataset[Any],
        *,
        classes: Any = None,
        progress: bool = True,
        most_positions: int = 1_000_000,
    ) -> Suspects:
        """Every labelled row of a loader or dataset that has not been verified, most suspect first.

        Args:
            loader: Yields ``(x, y)``, ``(x, y, index)`` or mappings. Without an index it must not shuffle.
            classes: Names for the classes in the table.
            progress: Show a progress bar.
            most_positions: With many labels a row, the table has an entry for each, up to this many.
        """
        self._require_learning()
        names, most = class_names(classes, self._classes), check_count(most_positions, "most_positions", 1)
        batches = self._judged(loader, progress)
        if (first := next(batches, None)) is None:
            raise ValueError("The loader gave no batches. Check that it is neither empty nor a used-up iterator.")
        if first.position.shape[1]:
            return most_suspect(chain([first], batches), most, names)
        index, _, given, best, own = (torch.cat(column) for column in zip(first, *batches))
        return self._table(index, given, best, own, names)

    def _judged(self, loader: Iterable[Any] | Dataset[Any], progress: bool) -> Iterator[Judged]:
        seen, batches = 0, ordered_batches(loader, indexed_may_shuffle=True)
        for batch in tqdm(batches, desc="labelling", disable=None if progress else True, leave=False):
            inputs, given, index = split_batch(batch)
            if given is None:
                raise ValueError("The loader gives no labels to check. Make it yield (x, y).")
            labels, positions = self._given(given)
            index = torch.arange(seen, seen + len(given)) if index is None else index.cpu()
            yield judge(self._posteriors(inputs, labels, positions).cpu(), labels, index, positions)
            seen += len(given)

    @torch.no_grad()
    def _posteriors(self, inputs: Any, labels: Tensor | None, positions: Positions | None) -> Tensor:
        if positions is not None:
            assert self._model_layout is not None
            inputs = Picked(inputs, positions, self._model_layout)
        elif self._layout.multi_label:  # its logits look like those of classes
            raise ValueError("With multi_label=True, pass every label's 0 or 1 as given.")
        self._follow(next(self._reader.model.parameters(), torch.empty(0)).device)
        return self.method.label_inputs(to_model(inputs, self._reader.model), labels)

    def _given(self, labels: Any) -> tuple[Tensor, Positions | None]:
        """A label for each row or labelled position, on the host."""
        given, positions = (labels if isinstance(labels, Tensor) else torch.tensor(np.asarray(labels))).cpu(), None
        if self.takes_positions and given.dim() > 1 and (self._has_had_positions or not is_one_logit(given)):
            positions = Positions.labelled(given)
            given = positions.take(given)
        given = binary_labels(given)
        if given.dim() != 1 or given.is_floating_point():
            raise TypeError("given must hold one whole class number a row, or -100 for a row that has none.")
        if self._classes:
            check_range(given, self._classes, "given")
        return given.long(), positions

    def _index(self, batch: Batch) -> Tensor | None:
        """Any whole numbers that tell rows apart will do. Another kind of index is not needed, and so is ignored."""
        try:
            return read_index(batch, None, "MetaLabelNet")
        except TypeError, ValueError, RuntimeError:
            return None

    def _family(self) -> str:
        return "MetaLabelNet"
