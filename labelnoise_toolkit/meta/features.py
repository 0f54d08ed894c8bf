"""Find a model's feature layers and read their inputs."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import is_sharded
from .._models import call, evaluating

_MOST_LAYERS = 3


class Reading(NamedTuple):
    """The inputs of the feature layers, earliest first, and the logits."""

    features: list[Tensor]
    logits: Tensor


class FeatureReader:
    """Gives a batch's features: the inputs of the head and of up to two fully connected layers before it.

    The head is the layer that produced the logits, or the one that the user names. The earlier layers matter because
    a model memorises wrong labels mostly in its last layers. With no such layer, the logits are the features.

    Hooks are on the model only during our own forward pass.
    """

    def __init__(self, model: nn.Module, head: str | nn.Module | None) -> None:
        modules = dict(model.named_modules())
        if isinstance(head, nn.Module):
            head = next((name for name, module in modules.items() if module is head), type(head).__name__)
        if head is not None and head not in modules:
            raise ValueError(f"The model has no layer {head!r}. Name one of its layers, such as {list(modules)[-3:]}.")
        self.model, self._head = model, head
        self._names: list[str] | None = None
        self._images, self._channels_last = False, True
        self.autocast: tuple[str, torch.dtype] | None = None  # as the user's loop has it

    def read(self, inputs: Any) -> Reading:
        """The features and logits of any inputs, in eval mode."""
        if self._names is None:
            self._names = self._choose(inputs)
        if not (self._images and isinstance(inputs, Tensor) and len(inputs) >= 32):
            return self._at_once(self._names, inputs)
        if self._channels_last and inputs.is_cpu:  # there it about halves the time of convolution and pooling
            try:
                return self._by_halves(self._names, inputs, torch.channels_last)
            except RuntimeError:  # the model calls view()
                self._channels_last = False
        return self._by_halves(self._names, inputs, torch.preserve_format)

    def _by_halves(self, names: list[str], images: Tensor, layout: torch.memory_format) -> Reading:
        """The user's activations are alive, and a conv net's first layers would add a third to them."""
        features, logits = zip(*(self._at_once(names, half.to(memory_format=layout)) for half in images.chunk(2)))
        return Reading([torch.cat(pair) for pair in zip(*features)], torch.cat(logits))

    def _at_once(self, names: list[str], inputs: Any) -> Reading:
        seen, logits = self._watch(names, inputs)
        if len(seen) != len(names):
            raise ValueError(f"The model skipped one of its layers {names}. Name one that always runs as head=.")
        return Reading([seen[name][0] for name in names] or [logits], logits)

    def precision(self) -> AbstractContextManager[Any]:
        """Casts are not cached: ours would cut the gradient of a later pass in the user's autocast block."""
        return torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else nullcontext()

    def _watch(self, names: list[str], inputs: Any) -> tuple[dict[str, tuple[Tensor, Any]], Tensor]:
        """The input and output of those layers that took one vector a row, in the order of their last calls."""
        seen: dict[str, tuple[Tensor, Any]] = {}

        def tap(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            x = args[0] if args else None
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested or x.layout != torch.strided:
                return
            if x.dim() > 2 and (name == self._head or x.shape[2:].numel() == 1):
                tokens = x.dim() == 3 and not isinstance(module, nn.Conv1d)
                x = x.mean(1) if tokens else x.flatten(2).mean(2)
            if x.dim() == 2:
                seen.pop(name, None)
                seen[name] = x, output

        handles = [self.model.get_submodule(name).register_forward_hook(partial(tap, name)) for name in names]
        try:
            with evaluating(self.model), self.precision(), torch.compiler.set_stance("force_eager"):
                logits = call(self.model, inputs)
        finally:
            for handle in handles:
                handle.remove()
        return {name: pair for name, pair in seen.items() if len(pair[0]) == len(logits)}, logits

    def _choose(self, inputs: Any) -> list[str]:
        candidates = [name for name, module in self.model.named_modules() if name == self._head or _has_matrix(module)]
        seen, logits = self._watch(candidates, inputs)
        if self._head is not None and self._head not in seen:
            raise ValueError(f"The layer {self._head!r} did not get one float input a row. Name another as head=.")
        self._images = isinstance(inputs, Tensor) and inputs.dim() == 4 and len(inputs) == len(logits)
        self._images &= not is_sharded(self.model)  # under FSDP every process must make the same number of passes
        latest_first = list(reversed(seen))
        alike = [name for name in latest_first if _same_predictions(seen[name][1], logits)]
        exact = [name for name in alike if seen[name][1].data_ptr() == logits.data_ptr()]
        heads = [self._head] if self._head is not None else exact or alike or latest_first
        chosen: dict[int, str] = {}
        for name in latest_first[latest_first.index(heads[0]) :] if heads else []:
            chosen.setdefault(seen[name][0].data_ptr(), name)  # layers that share an input count once
        return list(chosen.values())[:_MOST_LAYERS][::-1]


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # these take no hooks
        return False
    return isinstance(module, nn.Linear) or any(p.dim() > 1 for p in module.parameters(recurse=False))


def _same_predictions(output: Any, logits: Tensor) -> bool:
    """Whether the logits are this output, perhaps cast, scaled or normalised."""
    if not isinstance(output, Tensor) or output.numel() != logits.numel():
        return False
    return torch.equal(output.reshape(logits.shape).argmax(1), logits.argmax(1))
