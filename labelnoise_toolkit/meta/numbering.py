"""Notice trusted rows that number their classes otherwise than the training rows do."""

import numpy as np
import torch
from torch import Tensor

from .._agreement import renumbered, warn
from .._arrays import UNLABELLED
from ..relabel.memorisation import fingerprints
from .features import FeatureReader
from .rehearsal import try_trusted
from .trusted import TrustedSet
from .values import Examples

_STEPS = (16, 64, 256, 1024, 4096)
_TRAINING_ROWS, _TRUSTED_ROWS, _ROWS_PER_CLASS = 1024, 256, 5  # how many are compared, if there are as many
_LEAST_ROWS, _LEAST_PER_CLASS = 100, 4  # with fewer training rows, heavy noise passes for another numbering
_GAPLESS_ROWS = 8  # trusted rows a class, at which none is absent by chance
_MOST_CLASSES = 1024
_NEIGHBOURS = 16


class NumberingCheck:
    """At a few steps, compares each trusted row's class with the labels of the training rows nearest to it in logits.

    The model's predictions would not do, since the trusted rows soon bend those to their own numbering. Noise can
    look the same, so this only warns. It has no effect on training, and nothing to save.
    """

    def __init__(self, trusted: TrustedSet, reader: FeatureReader) -> None:
        self._trusted, self._reader = trusted, reader
        self._recent: list[list[Tensor]] = []
        self._warned = False

    def observe(self, examples: Examples, logits: Tensor, labels: Tensor, step: int) -> None:
        """Take a training call's rows. Only the steps that compare wait for the device."""
        due, classes = next((due for due in _STEPS if due >= step), None), logits.shape[1]
        if due is None or classes > _MOST_CLASSES:
            return
        wanted = max(_TRAINING_ROWS, _ROWS_PER_CLASS * classes)
        if 2 * step > due and (due - step) * len(labels) < wanted:  # earlier logits are from too different a model
            keys = fingerprints(examples.inputs, labels) if examples.index is None else examples.index
            stride = max(len(labels) // wanted, 1)
            self._recent.append([column.detach()[::stride].clone() for column in (logits, labels, keys)])
        if step == due:
            self._compare(classes, len(labels))

    def _compare(self, classes: int, batch_size: int) -> None:
        logits, labels = self._take_recent()
        count = max(_TRUSTED_ROWS, _ROWS_PER_CLASS * classes)
        # Under FSDP every process must run the model, whatever it has found.
        trusted_logits, true = try_trusted(self._trusted, self._reader, count, classes, batch_size)
        if self._warned or len(labels) < max(_LEAST_ROWS, _LEAST_PER_CLASS * classes):
            return
        seen = labels_nearby(trusted_logits, true, logits, labels)
        if len(true) >= _GAPLESS_ROWS * len(true.unique()):
            # Numbering folders leaves no gap, so a skipped class was left out, and it is noise that leads into it.
            seen = seen.where(torch.isin(seen, true) | (seen > true.max()) | (seen == UNLABELLED), true)
        doubts = renumbered(true.numpy(), seen.numpy(), np.arange(classes))
        self._warned = bool(doubts)
        warn(doubts)

    def _take_recent(self) -> tuple[Tensor, Tensor]:
        """The labelled rows, each once. Rows that cannot be told apart have the key 0, and all count."""
        recent, self._recent = self._recent[::-1], []
        logits, labels, keys = (torch.cat(column).cpu() for column in zip(*recent))
        usable = keys == 0
        usable[torch.from_numpy(np.unique(keys.numpy(), return_index=True)[1])] = True
        usable &= (labels >= 0) & logits.amax(1).isfinite()
        return logits[usable], labels[usable]


def labels_nearby(logits: Tensor, own: Tensor, other_logits: Tensor, other_labels: Tensor) -> Tensor:
    """What each row's ``k`` nearest other rows say. Take ``sqrt(k) / 2`` off the count of their commonest label.

    If that leaves over twice the count of the row's ``own`` label, it is the answer; if no more than that count,
    ``own`` is; in between there is none.
    """
    per_class = len(other_labels) // logits.shape[1]
    k = min(max(_NEIGHBOURS, per_class // 8), max(per_class // 2, 1))
    nearest = other_labels[torch.cdist(_place(logits), _place(other_logits)).topk(k, largest=False).indices]
    votes = nearest.new_zeros(logits.shape).scatter_add_(1, nearest, torch.ones_like(nearest))
    most, commonest = votes.max(1)
    rival, support = most - k**0.5 / 2, votes.gather(1, own[:, None])[:, 0]
    return commonest.where(rival > 2 * support, own.where(rival <= support, UNLABELLED))


def _place(logits: Tensor) -> Tensor:
    """Logits less their mean, which says nothing. A masked class is merely far off."""
    bounded = logits.float().log_softmax(1).clamp(min=-30).nan_to_num()
    return bounded - bounded.mean(1, keepdim=True)
