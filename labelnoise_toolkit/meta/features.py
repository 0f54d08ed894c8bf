"""Find a model's feature layers and read their inputs from the user's own forward pass."""

import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._criterion import Batch
from .._models import call, evaluating

_MAX_VIEWS = 3


class _Tap:
    """A forward hook that keeps a layer's last input and output, if the input is one vector a row."""

    def __init__(self, pool: bool) -> None:
        self.pool = pool
        self.seen: tuple[Tensor, Any] | None = None

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested or x.layout != torch.strided:
            return
        if x.dim() > 2 and self.pool:
            tokens = x.dim() == 3 and not isinstance(module, nn.Conv1d)
            x = x.mean(1) if tokens else x.flatten(2).mean(2)
        elif x.dim() > 2 and x.shape[2:].numel() == 1:
            x = x.flatten(1)
        if x.dim() == 2:
            self.seen = x.detach(), output.detach() if isinstance(output, Tensor) else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled or copied model gets a standard-library no-op in this hook's place, so it loads without us.
        return getattr, (nullcontext(), "__exit__")


def _remove(handles: dict[str, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()


class FeatureReader:
    """Gives a batch's *views*: the inputs of the head and of up to two fully connected layers before it.

    The head is the layer that produced the logits, or the one that the user names. The earlier views matter because
    a model memorises wrong labels mostly in its last layers. With no such layer, the logits are the only view.

    Hooks go on at construction, since torch.compile does not notice later ones. If they missed the batch, or saw
    another one, the model is run again on the inputs.
    """

    def __init__(self, model: nn.Module, head: str | nn.Module | None, *, listen: bool) -> None:
        modules = dict(model.named_modules())
        if isinstance(head, nn.Module):
            head = next((name for name, module in modules.items() if module is head), type(head).__name__)
        if head is not None and head not in modules:
            raise ValueError(f"The model has no layer {head!r}. Name one of its layers, such as {list(modules)[-3:]}.")
        self.model, self._head, self._listen = model, head, listen
        self._names = [name for name, module in modules.items() if name == head or _has_weights(module)]
        self._found = self._verifiable = self._stale = False
        self._attach()

    def _attach(self) -> None:
        self._taps: dict[str, _Tap] = {}
        self._handles: dict[str, RemovableHandle] = {}
        if self._listen:
            self._taps, self._handles = self._hook()
        weakref.finalize(self, _remove, self._handles)

    def _hook(self) -> tuple[dict[str, _Tap], dict[str, RemovableHandle]]:
        taps, modules = {name: _Tap(name == self._head) for name in self._names}, dict(self.model.named_modules())
        # Layers may have been wrapped since construction, as LoRA does.
        taps = {name: tap for name, tap in taps.items() if name in modules}
        return taps, {name: modules[name].register_forward_hook(tap) for name, tap in taps.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_taps", "_handles")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _taps={}, _handles={})
        if "_modules" in vars(self.model):  # else the model holds this criterion, and hooks wait for the first call
            self._attach()

    def remove_hooks(self) -> None:
        _remove(self._handles)
        self._taps, self._listen = {}, False

    def prepare(self, inputs: Any) -> None:
        """Choose the layers by watching one forward pass, and unhook the others."""
        if not self._found:
            self._choose(inputs)
            for name in set(self._taps) - set(self._names):
                del self._taps[name]
                self._handles.pop(name).remove()
        if self._listen and len(self._taps) != len(self._names):
            _remove(self._handles)
            self._attach()

    def _choose(self, inputs: Any) -> None:
        modules = dict(self.model.named_modules())
        self._names = [name for name, module in modules.items() if name == self._head or _has_weights(module)]
        order: list[str] = []
        taps, handles = self._hook()
        for name in taps:
            handles[f"{name}/order"] = modules[name].register_forward_hook(lambda *_, name=name: order.append(name))
        logits = self._run(inputs, handles)
        seen = {name: tap.seen for name, tap in taps.items() if tap.seen and len(tap.seen[0]) == len(logits)}
        latest_first = [name for name in dict.fromkeys(reversed(order)) if name in seen]
        if self._head is not None and self._head not in seen:
            raise ValueError(f"The layer {self._head!r} did not get one float input a row. Name another as head=.")
        producers = [name for name in latest_first if _same_predictions(seen[name][1], logits)]
        exact = [name for name in producers if seen[name][1].data_ptr() == logits.data_ptr()]
        heads = [self._head] if self._head is not None else exact or producers or latest_first
        chosen: dict[int, str] = {}
        for name in latest_first[latest_first.index(heads[0]) :] if heads else []:
            chosen.setdefault(seen[name][0].data_ptr(), name)  # layers that share an input give one view
        self._names = list(chosen.values())[:_MAX_VIEWS][::-1]
        self._found, self._verifiable = True, bool(heads) and heads[0] in producers

    def _run(self, inputs: Any, handles: dict[str, RemovableHandle]) -> Tensor:
        """A forward pass of our own, which leaves what the hooks saw of the user's pass in place."""
        kept = [(tap, tap.seen) for tap in self._taps.values()]
        try:
            with evaluating(self.model), torch.compiler.set_stance("force_eager"):
                return call(self.model, inputs)
        finally:
            _remove(handles)
            for tap, seen in kept:
                tap.seen = seen

    def refresh(self, share: float) -> None:
        """Live features are always fresh."""

    def compute(self, inputs: Any) -> tuple[list[Tensor], Tensor]:
        """The views and logits of any inputs, in eval mode."""
        self.prepare(inputs)
        taps, handles = self._hook()
        logits = self._run(inputs, handles)
        views = [tap.seen[0] for tap in taps.values() if tap.seen and len(tap.seen[0]) == len(logits)]
        if len(views) != len(self._names):
            raise ValueError(f"The model skipped one of its layers {self._names}. Name one that always runs as head=.")
        return views or [logits], logits

    def read(self, batch: Batch) -> list[Tensor]:
        """The views of the batch that the user's model has just seen."""
        if not self._names:
            return [batch.logits.detach()]
        taps = [self._taps.get(name) for name in self._names]
        seen = [tap.seen for tap in taps if tap and tap.seen and len(tap.seen[0]) == len(batch.target)]
        for tap in self._taps.values():
            tap.seen = None
        if len(seen) == len(taps):
            output = seen[-1][1]
            if not self._verifiable or output.data_ptr() == batch.output.data_ptr():
                return [view for view, _ in seen]
            if batch.checked:
                self._stale = not _same_predictions(output, batch.output)
            if not self._stale:
                return [view for view, _ in seen]
        return self.compute(batch.inputs)[0]


def _has_weights(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or any(p.dim() > 1 for p in module.parameters(recurse=False))


def _same_predictions(output: Tensor | None, logits: Tensor) -> bool:
    """Whether the logits are this output, perhaps cast, scaled or normalised."""
    if output is None or output.numel() != logits.numel():
        return False
    return torch.equal(output.reshape(logits.shape).argmax(1), logits.argmax(1))
