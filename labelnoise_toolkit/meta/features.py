"""Find a model's feature layers and read their inputs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import is_sharded
from .._models import call_as_is, class_logits, evaluating, is_one_logit
from .._positions import Picked

_MOST_LAYERS = 3


class Reading(NamedTuple):
    """The inputs of the feature layers, earliest first, and the logits."""

    features: list[Tensor]
    logits: Tensor


class _Call(NamedTuple):
    """One layer's call. ``untouched`` is its output before any later layer changed it in place."""

    name: str
    input: Tensor
    output: Any
    untouched: Tensor | None = None


class FeatureReader:
    """Gives a batch's features: the inputs of the head and of up to two fully connected layers before it.

    The head is the layer that produced the logits, or the one that the user names. The earlier layers matter because
    a model memorises wrong labels mostly in its last layers. With no such layer, the logits are the features.
    If the head scores every token and the model keeps one, as Llama and GPT-2 do, its input at that token is read.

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
        self._picks_token = False
        self._images, self._channels_last = False, True
        self.autocast: tuple[str, torch.dtype] | None = None  # as the user's loop has it

    def read(self, inputs: Any) -> Reading:
        """The features and logits of any inputs, in eval mode. Positions have no features."""
        if isinstance(inputs, Picked):
            return Reading([], class_logits(self._watch([], inputs)[2]))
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
        seen, tokens, logits = self._watch(names, inputs)
        if self._picks_token and tokens is not None:
            return Reading([_at_kept_token(tokens.input, tokens, logits)], class_logits(logits))
        if len(seen) != len(names):
            raise ValueError(f"The model skipped one of its layers {names}. Name one that always runs as head=.")
        return Reading([seen[name].input for name in names] or [logits], class_logits(logits))

    def precision(self) -> AbstractContextManager[Any]:
        """Casts are not cached: ours would cut the gradient of a later pass in the user's autocast block."""
        return torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else nullcontext()

    def _watch(self, names: list[str], inputs: Any) -> tuple[dict[str, _Call], _Call | None, Tensor]:
        """The last calls, in order, of the layers that took one vector a row; the last call on tokens; the logits."""
        seen: dict[str, _Call] = {}
        on_tokens: _Call | None = None

        def tap(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            nonlocal on_tokens
            x = args[0] if args else None
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested or x.layout != torch.strided:
                return
            tokens = x.dim() == 3 and not isinstance(module, nn.Conv1d)
            if tokens and self._head in (None, name):
                on_tokens = _Call(name, x, output)
            if x.dim() > 2 and (name == self._head or x.shape[2:].numel() == 1):
                x = x.mean(1) if tokens else x.flatten(2).mean(2)
            if x.dim() == 2:
                choosing = self._names is None and isinstance(output, Tensor)
                seen.pop(name, None)
                seen[name] = _Call(name, x, output, output.clone() if choosing else None)

        handles = [self.model.get_submodule(name).register_forward_hook(partial(tap, name)) for name in names]
        try:
            with evaluating(self.model), self.precision(), torch.compiler.set_stance("force_eager"):
                logits = call_as_is(self.model, inputs)
        finally:
            for handle in handles:
                handle.remove()
        logits = logits.reshape(-1, 1) if is_one_logit(logits) else logits  # as the head made them
        return {name: layer for name, layer in seen.items() if len(layer.input) == len(logits)}, on_tokens, logits

    def _choose(self, inputs: Any) -> list[str]:
        try:
            seen, tokens, logits = self._watch(self._candidates(), inputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(
                f"The model cannot run on these inputs ({error}). Pass all that it was called with: a tensor, a tuple "
                "of arguments or a mapping of keywords."
            ) from error
        if self._head is not None and self._head not in seen:
            raise ValueError(f"The layer {self._head!r} did not get one float input a row. Name another as head=.")
        self._images = isinstance(inputs, Tensor) and inputs.dim() == 4 and len(inputs) == len(logits)
        self._images &= not is_sharded(self.model)  # under FSDP every process must make the same number of passes
        if tokens is not None and _holds_logits(tokens, logits):
            self._picks_token = True
            return [tokens.name]
        latest_first = [
            name for name in reversed(seen) if name == self._head or not _is_low_rank(seen[name], seen.values(), logits)
        ]
        alike = [name for name in latest_first if _same_predictions(seen[name].output, logits)]
        exact = [name for name in alike if _address(seen[name].output) == _address(logits)]
        heads = [self._head] if self._head is not None else exact or alike or latest_first
        chosen: dict[int, str] = {}
        for name in latest_first[latest_first.index(heads[0]) :] if heads else []:
            chosen.setdefault(_address(seen[name].input), name)  # layers that share an input count once
        return list(chosen.values())[:_MOST_LAYERS][::-1]

    def _candidates(self) -> list[str]:
        """Layers with a matrix. peft wraps a ``base_layer`` and its adapters, which count as one layer."""
        modules = dict(self.model.named_modules())
        adapted = [name for name in modules if f"{name}.base_layer" in modules]
        inside = tuple(f"{name}." for name in adapted)
        return [
            name
            for name, module in modules.items()
            if name == self._head or name in adapted or (_has_matrix(module) and not name.startswith(inside))
        ]


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # these take no hooks
        return False
    return isinstance(module, nn.Linear) or any(p.dim() > 1 for p in module.parameters(recurse=False))


def _address(tensor: Tensor) -> int:
    """An empty batch has no memory, but its process must choose the layers that the others do."""
    return tensor.data_ptr() or id(tensor)


def _at_kept_token(values: Tensor, head: _Call, logits: Tensor) -> Tensor:
    """Each row's values at the token whose scores are the row's logits."""
    token = (head.output.float() - logits[:, None]).abs().sum(2).argmin(1)
    return values[torch.arange(len(token), device=token.device), token]


def _holds_logits(layer: _Call, logits: Tensor) -> bool:
    scores = layer.output
    if not isinstance(scores, Tensor) or scores.shape != (len(logits), layer.input.shape[1], *logits.shape[1:]):
        return False
    return torch.allclose(_at_kept_token(scores, layer, logits).to(logits), logits, rtol=0, atol=0, equal_nan=True)


def _is_low_rank(layer: _Call, others: Iterable[_Call], logits: Tensor) -> bool:
    """Whether it is the second of two factors, as in LoRA, and no head. Its input is a mere squeeze of the first's."""
    squeezed = any(
        first.output is layer.input
        and first.untouched is not None
        and torch.equal(first.untouched, layer.input)
        and first.input.shape[1] > layer.input.shape[1]
        for first in others
    )
    if not squeezed or not isinstance(layer.output, Tensor) or layer.output.shape != logits.shape:
        return squeezed
    pair = (class_logits(scores).float() for scores in (layer.output, logits))
    own, final = (scores - scores.mean(1, keepdim=True) for scores in pair)
    return bool((own - final).norm() > 0.05 * final.norm())


def _same_predictions(output: Any, logits: Tensor) -> bool:
    """Whether the logits are this output, perhaps cast, scaled or normalised."""
    if not isinstance(output, Tensor) or output.numel() != logits.numel():
        return False
    return torch.equal(class_logits(output.reshape(logits.shape)).argmax(1), class_logits(logits).argmax(1))
