"""The contract that every criterion keeps: one call, checked input, and state that saves and loads whole."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ._arrays import UNLABELLED
from ._batch import Batch, check_labels, read_pair, read_sample_weight
from ._compat import as_resizable
from ._damage import INCOMPLETE, check_layout, check_precision, check_shapes, check_values, digest, layout
from ._devices import LateFaults, on_host
from ._distributed import world_size
from ._models import is_one_logit, logits_of
from ._positions import Layout, Positions
from ._rows import RowTable
from ._state import State, Stateful, is_set, under
from ._weighting import Weighting

FORMAT_VERSION = 3
type Reduction = Literal["mean", "sum", "none"]
_HEADER = ("format_version", "kind", "step", "classes")


class Criterion(Stateful):
    """Base of all criteria, called as ``criterion(logits, target, inputs=x, index=i)``.

    A subclass defines `row_losses`. It may have parameters, buffers and child modules, which save and load as usual.

    Args:
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        weight: A weight for each class, as in torch's cross-entropy. A row's loss is multiplied by its given label's,
            and a mean divides by their sum.
        label_smoothing: As in torch's cross-entropy: this share of the loss is cross-entropy to even probabilities.

    Attributes:
        step: Training calls so far. Calls in eval mode or under ``no_grad`` do not count.

    >>> class MeanAbsoluteError(Criterion):
    ...     def row_losses(self, batch):
    ...         return 1 - batch.logits.softmax(1).gather(1, batch.target.clamp(min=0)[:, None])[:, 0]
    >>> MeanAbsoluteError()(torch.zeros(2, 4), torch.tensor([0, -100]))
    tensor(0.7500)
    """

    takes_positions = True  # False for a criterion that keeps a table with one label's worth for each row

    def __init__(self, reduction: Reduction = "mean", weight: Any = None, label_smoothing: float = 0.0) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        self.reduction = reduction
        self._weighting = Weighting(weight, label_smoothing)
        self._layout = Layout()
        self.step = 0
        self._classes = 0
        self._device: torch.device | None = None
        self._calls = {True: 0, False: 0}  # in training, and outside it
        self._faults = LateFaults()
        self._shapes: dict[str, torch.Size] | None = None

    @torch.compiler.disable
    def forward(
        self,
        logits: Any,
        target: Tensor,
        inputs: Any = None,
        index: Any = None,
        *,
        sample_weight: Any = None,
        **unknown: Any,
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: Shape (batch, classes), or a model output with ``.logits``. A binary model may give one logit a row,
                of shape (batch,) or (batch, 1). For tokens or pixels, (batch, classes, ...) or (batch, ..., classes).
            target: Class numbers, shape (batch,). -100 marks an unlabelled row. With one logit they may be floats, or
                in a column. For tokens or pixels, (batch, ...), where -100 is padding.
            inputs: What the model was called with: a tensor, a tuple of arguments or a mapping of keywords.
            index: Each row's position in the training set, as `IndexedDataset` yields it.
            sample_weight: A weight for each row's loss, or each position's. A mean divides by the sum of the weights.
            **unknown: Refused, so that no setting is dropped without a word.
        """
        if unknown:
            raise TypeError(
                f"{type(self).__name__} does not take {sorted(unknown)} in a call. Pass only inputs=, index= and "
                "sample_weight=; weight= and label_smoothing= go to the constructor."
            )
        return self._loss_of(self._read(logits, target, inputs, index, sample_weight))

    def row_losses(self, batch: Batch) -> Tensor:
        """Each row's loss, with autocast off. Unlabelled rows' are dropped. Learn only if ``batch.learning``."""
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """A few figures for a logger. Reading them waits for the device."""
        self._faults.report()
        return {"step": float(self.step)}

    def _loss_of(self, batch: Batch) -> Tensor:
        if nothing_to_do(batch):
            return self._reduce(batch.logits.sum(1), batch.target.sum(), batch.positions)
        with full_precision(batch.logits):
            losses, labelled = self.row_losses(batch), batch.target != UNLABELLED
            if self._weighting.is_plain(batch):
                loss = self._reduce(losses.where(labelled, 0), labelled.sum(), batch.positions)
            else:
                losses, total = self._weighting.apply(losses.where(labelled, 0), batch)
                loss = self._reduce(losses.where(labelled, 0), total, batch.positions, least=0)
        self._count(batch)
        return loss

    def _reduce(self, losses: Tensor, count: Tensor, positions: Positions | None, least: int = 1) -> Tensor:
        if self.reduction == "none":
            return losses if positions is None else positions.spread(losses)
        return losses.sum() if self.reduction == "sum" else losses.sum() / count.clamp(min=least)

    def _count(self, batch: Batch) -> None:
        if batch.learning:
            self.step += 1
            self._classes = batch.logits.shape[1]

    def _read(self, output: Any, target: Tensor, inputs: Any, index: Any, sample_weight: Any = None) -> Batch:
        raw, learning = logits_of(output), self.training and torch.is_grad_enabled()
        checked = self._is_check_due(learning) or on_host(raw)
        if self._layout.has_positions(raw) and not self.takes_positions:
            raise ValueError(
                f"{self._kind()} takes one label a row, and logits of shape (batch, classes), not {tuple(raw.shape)}. "
                "For tokens or pixels use MetaLabelNet with its default steering, which stores nothing for each."
            )
        output, target, positions = read_pair(raw, target, self._layout, checked)
        kind, classes = output.device.type, output.shape[1]
        if self._classes and classes != self._classes:
            columns = "one column, for two classes" if is_one_logit(raw) else f"{classes} columns"
            raise ValueError(
                f"The logits have {columns}, but {self._class_source()} has {self._classes} classes. "
                "Use the same number of classes for both."
            )
        self._weighting.check(classes)
        if checked:
            self._faults.report()
        logits = output if output.element_size() >= 4 else output.float()
        labels = target.to(output.device, torch.long, copy=not checked)  # a copy, since rows may be set aside in it
        autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        batch = Batch(logits, output, labels, inputs, index, learning, checked, autocast, None, self._faults, positions)
        check_labels(batch, target)
        if sample_weight is not None:
            batch = replace(batch, sample_weight=read_sample_weight(batch, sample_weight))
        self._follow(output.device)
        self._calls[learning] += 1
        return batch

    def _is_check_due(self, learning: bool) -> bool:
        """Reading a value back stalls an accelerator, so there only the first calls and every 128th do it."""
        calls = self._calls[learning]
        return calls < 4 or calls % 128 == 0

    def _follow(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            self._fixed_shapes()
            for _, part in self.parts():
                part.move(device)

    def _class_source(self) -> str:
        return "the criterion's state"

    def _kind(self) -> str:
        return type(self).__name__

    def _migrate(self, old: State) -> State:
        """Today's entries for those of format 1 or 2, both less their header."""
        return old

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._device = None  # the next call brings all state to the logits
        return super()._apply(fn, recurse)

    def _free_keys(self) -> Iterable[str]:
        return *_HEADER, "layout", *self.saved

    def _all_entries(self) -> State:
        return {prefix + key: value for prefix, part in self.parts() for key, value in part.entries().items()}

    def _fixed_shapes(self) -> dict[str, torch.Size]:
        """Of the entries that have a shape before anything is learned or loaded, which is when this is first asked."""
        if self._shapes is None:
            self._shapes = {key: value.shape for key, value in self._all_entries().items() if is_set(value)}
        return self._shapes

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        header = FORMAT_VERSION, digest(self._kind()), self.step, self._classes
        destination.update({prefix + key: torch.tensor(value) for key, value in zip(_HEADER, header)})
        destination[prefix + "layout"] = as_resizable(layout(self._all_entries()))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Check everything before anything changes. torch then hands the children what is left in ``state_dict``."""
        state = under(state_dict, prefix)
        if prefix and not state:  # a parent module's checkpoint from before it had this criterion
            missing.append(prefix + _HEADER[0])
            return
        version, step, classes = self._take_header(state)
        saved_layout = state.pop("layout", None)
        if version < FORMAT_VERSION:
            state, saved_layout = self._migrated(state), None
        self._check_parts(state, classes, saved_layout)
        for key in under(state_dict, prefix):
            del state_dict[prefix + key]
        state_dict.update({prefix + key: value for key, value in state.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        self.step, self._classes, self._device = step, classes, None

    def _take_header(self, state: State) -> tuple[int, int, int]:
        """Remove and check it. Return the format version, the step and the number of classes."""
        if not set(_HEADER) <= set(state):
            raise ValueError("This is not a criterion's saved state. Pass all of what criterion.state_dict() gave.")
        header = {key: state.pop(key) for key in _HEADER}
        check_values(header)
        check_shapes(header, dict.fromkeys(_HEADER, torch.Size()))
        version, kind, step, classes = (int(value) for value in header.values())
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"The state has format version {version}, not 1 to {FORMAT_VERSION}. Upgrade the toolkit.")
        if kind != digest(self._kind()):
            raise ValueError(f"The state is not from a {self._kind()}. Build the criterion as it was when saved.")
        if self._classes and classes and classes != self._classes:
            raise ValueError(f"The state has {classes} classes, not {self._classes}. Load one saved on this data.")
        return version, step, classes

    def _migrated(self, old: State) -> State:
        if int(old.pop("contents", -1)) != digest(*old):
            raise ValueError(INCOMPLETE)
        try:
            new = self._migrate(old)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"The state's entries do not fit each other ({error}). Load an unedited one.") from error
        check_values({key: value for key, value in old.items() if key not in new})  # the rest are checked as today's
        return new

    def _check_parts(self, state: State, classes: int, saved_layout: Tensor | None) -> None:
        parts = [(prefix, part, part.own_entries(state, prefix)) for prefix, part in self.parts()]
        entries = {prefix + key: value for prefix, _, own in parts for key, value in own.items()}
        check_values(entries)
        shapes = dict(self._fixed_shapes())
        for prefix, part, own in parts:
            if any(name not in own and not isinstance(getattr(part, name), dict) for name in part.saved):
                raise ValueError(INCOMPLETE)
            check_shapes(own, {name: torch.Size() for name in part.saved if isinstance(getattr(part, name), int)})
            check_precision(own, part.may_be_half)
            part.check_saved(own)
            if isinstance(part, RowTable) and is_set(own["values"]):
                shapes[prefix + "values"] = torch.Size([part.rows, classes])
        if saved_layout is None:
            check_shapes(entries, shapes)
        else:
            check_layout(entries, saved_layout)


def nothing_to_do(batch: Batch) -> bool:
    """An empty batch is skipped, unless other processes wait for this one's rows."""
    return not len(batch.target) and not (batch.learning and world_size() > 1)


def full_precision(logits: Tensor) -> AbstractContextManager[Any]:
    kind = logits.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
