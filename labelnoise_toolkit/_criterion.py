"""The contract that every criterion keeps: one call, checked input, and state that saves and loads whole."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arrays import UNLABELLED
from ._distributed import world_size
from ._models import logits_of

FORMAT_VERSION = 2
Reduction = Literal["mean", "sum", "none"]
_HEADER = ("format_version", "kind", "contents", "step", "classes")


@dataclass
class Batch:
    """One call's arguments. ``logits`` are float32 or float64; ``output`` is the tensor as it was passed."""

    logits: Tensor
    output: Tensor
    target: Tensor
    inputs: Any
    index: Any
    learning: bool
    checked: bool
    autocast: tuple[str, torch.dtype] | None


class Criterion(nn.Module):
    """Base of all criteria, called as ``criterion(logits, target, inputs=x, index=i)``.

    Learned state is a dict of tensors, not buffers: ``.half()`` would round buffers, and DistributedDataParallel
    would overwrite them. It follows the logits to their device.

    Attributes:
        step: Training calls so far. Calls in eval mode or under ``no_grad`` do not count.
    """

    def __init__(self, reduction: Reduction) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        self.reduction = reduction
        self.step = 0
        self._classes = 0
        self._state: dict[str, Tensor] = {}
        self._device: torch.device | None = None
        self._calls = 0

    @torch.compiler.disable
    def forward(self, logits: Any, target: Tensor, inputs: Any = None, index: Any = None, **_: Any) -> Tensor:
        """The loss of a batch.

        Args:
            logits: Shape (batch, classes), or a model output with ``.logits``.
            target: Class numbers, shape (batch,). -100 marks an unlabelled row.
            inputs: What the model was called with: a tensor, a tuple of arguments or a mapping of keywords.
            index: Each row's position in the training set, as `IndexedDataset` yields it.
        """
        batch = self._read(logits_of(logits), target, inputs, index)
        device = batch.logits.device
        if device != self._device:
            self._move(device)
        if not len(batch.target) and not (batch.learning and world_size() > 1):
            return batch.logits.sum(1) if self.reduction == "none" else batch.logits.sum()
        with torch.autocast(device.type, enabled=False) if batch.autocast else nullcontext():
            losses, unlabelled_count = self._losses(batch)
        if batch.learning:
            self.step += 1
            self._classes = batch.logits.shape[1]
        if self.reduction == "none":
            return losses
        if self.reduction == "sum" or not len(losses):
            return losses.sum()
        return losses.mean() if unlabelled_count else losses.sum() / (batch.target != UNLABELLED).sum().clamp_(min=1)

    def _losses(self, batch: Batch) -> tuple[Tensor, bool]:
        """Each row's loss, and whether unlabelled rows count towards the mean."""
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """A few figures for a logger. Reading them waits for the device."""
        return {"step": float(self.step)}

    def _read(self, output: Tensor, target: Tensor, inputs: Any, index: Any) -> Batch:
        if output.dim() != 2 or output.shape[1] < 2 or not output.is_floating_point():
            raise ValueError(
                f"logits must be floats of shape (batch, classes) with two classes or more, not {tuple(output.shape)} "
                f"{output.dtype}. Give a binary model two outputs, and flatten any extra dimensions into the batch."
            )
        if not isinstance(target, Tensor):
            raise TypeError(f"target must be a tensor of class numbers, not {type(target).__name__}. Encode it first.")
        rows, classes = output.shape
        if target.shape == output.shape:
            raise ValueError(
                "target holds soft or one-hot labels, as mixup makes, but noise is modelled on the label that was "
                "given. Pass class numbers of shape (batch,)."
            )
        if target.shape != (rows,):
            raise ValueError(f"target has shape {tuple(target.shape)}. Pass one class number a row: ({rows},).")
        if target.is_floating_point():
            raise TypeError(f"target must hold whole class numbers, not {target.dtype}. Use target.long().")
        if self._classes and classes != self._classes:
            raise ValueError(
                f"The logits have {classes} columns, but {self._class_source()} has {self._classes} classes. "
                "Use the same number of classes for both."
            )
        target = target.to(output.device, torch.long)
        # Reading a value back stalls an accelerator, so there only the first calls and every 128th are checked.
        checked = output.device.type == "cpu" or self._calls < 4 or self._calls % 128 == 0
        self._calls += 1
        if checked:
            check_range(target, classes, "target")
        logits = output if output.element_size() >= 4 else output.float()
        kind, learning = output.device.type, self.training and torch.is_grad_enabled()
        autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        return Batch(logits, output, target, inputs, index, learning, checked, autocast)

    def _class_source(self) -> str:
        return "the criterion's state"

    def _move(self, device: torch.device) -> None:
        for key, value in self._state.items():
            self._state[key] = value.to(self._home(key, device))
        self._device = device

    def _home(self, key: str, device: torch.device) -> torch.device:
        """Where a piece of state lives. Counters stay on the host, where reading them is free."""
        return torch.device("cpu") if key.endswith("_count") else device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Criterion":
        self._move(fn(torch.empty(0, device=self._device)).device)
        return self

    def _kind(self) -> str:
        return type(self).__name__

    def _check_saved(self, state: dict[str, Tensor]) -> None:
        """Raise ValueError if saved state was learned on other data."""

    def _migrate(self, state: dict[str, Tensor], version: int) -> None:
        """Bring saved state up to today's format, by replacing its entries."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        header = FORMAT_VERSION, _digest(self._kind()), _digest(*self._state), self.step, self._classes
        destination.update({prefix + key: torch.tensor(value) for key, value in zip(_HEADER, header)})
        destination.update({prefix + key: value for key, value in self._state.items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        state = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
        if prefix and not state:  # a parent module's checkpoint from before it had this criterion
            missing.append(prefix + _HEADER[0])
            return
        if not set(_HEADER) <= set(state):
            raise ValueError("This is not a criterion's saved state. Pass all of what criterion.state_dict() gave.")
        version, kind, contents, step, classes = (int(state.pop(key)) for key in _HEADER)
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"The state has format version {version}, not 1 to {FORMAT_VERSION}. Upgrade the toolkit.")
        if kind != _digest(self._kind()):
            raise ValueError(f"The state is not from a {self._kind()}. Build the criterion as it was when saved.")
        if contents != _digest(*state):
            raise ValueError("The state has entries missing or added. Pass all of what criterion.state_dict() gave.")
        if self._classes and classes and classes != self._classes:
            raise ValueError(f"The state has {classes} classes, not {self._classes}. Load one saved on this data.")
        self._check_saved(state)
        self._migrate(state, version)
        device = self._device or torch.device("cpu")
        loaded = {key: value.detach().to(self._home(key, device), copy=True) for key, value in state.items()}
        self._state.clear()
        self._state.update(loaded)
        self.step, self._classes = step, classes or self._classes


def _digest(*names: str) -> int:
    return zlib.crc32(" ".join(sorted(names)).encode())


def check_range(labels: Tensor, classes: int, name: str) -> None:
    values = labels.cpu().numpy()
    if values.size and (values.max() >= classes or values.min() < 0):
        bad = values[(values >= classes) | ((values < 0) & (values != UNLABELLED))]
        if bad.size:
            raise ValueError(
                f"{name} holds the label {bad[0]}, out of range for {classes} classes. "
                f"Number the classes from 0 to {classes - 1}, and mark an unlabelled row with -100."
            )


def read_index(batch: Batch, rows: int, owner: str) -> Tensor:
    """The batch's checked row numbers."""
    if batch.index is None:
        raise ValueError(f"{owner} needs each row's position. Wrap the data in IndexedDataset and pass index=i.")
    index = torch.as_tensor(batch.index)
    if index.is_floating_point() or index.dtype == torch.bool or index.shape != batch.target.shape:
        raise ValueError(
            f"index must hold one whole row number for each of the {len(batch.target)} rows, not {index.dtype} of "
            f"shape {tuple(index.shape)}. Pass the index that IndexedDataset yields."
        )
    if batch.checked and len(index):
        values = index.cpu().numpy()
        if values.min() < 0 or values.max() >= rows:
            raise ValueError(
                f"index runs from {values.min()} to {values.max()}, out of range for {rows} rows. "
                f"Wrap the data in IndexedDataset after splitting it, and build {owner} from those same rows."
            )
    return index.to(batch.target.device, torch.long, non_blocking=batch.target.is_cuda)


def cross_entropy(batch: Batch) -> Tensor:
    return F.cross_entropy(batch.logits, batch.target, reduction="none")


def merge_repeats(index: Tensor, values: Tensor, *, total: bool = False) -> Tensor:
    """Give rows that share an index their mean or total, so that writing them to a table has one outcome."""
    if index.device.type == "cpu" and len(set(index.tolist())) == len(index):
        return values
    ordered = index.sort().values
    first = torch.searchsorted(ordered, index)
    sums = torch.zeros_like(values).index_add_(0, first, values)[first]
    return sums if total else sums / (torch.searchsorted(ordered, index, right=True) - first)[:, None]
