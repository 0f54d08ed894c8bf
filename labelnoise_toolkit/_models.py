"""Call a user's model, whatever it takes and returns, and leave no trace on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ._positions import Picked


def mlp(width: int, hidden: Sequence[int], classes: int) -> nn.Sequential:
    sizes = [width, *hidden]
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], classes))


def logits_of(output: Any) -> Tensor:
    """A tensor, or the logits in an output object, a mapping or a tuple."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list):
        floats = [item for item in output if isinstance(item, Tensor) and item.is_floating_point()]
        found = [item for item in floats if item.dim() in (1, 2)]
        if found and found[0].dim() == 1 and any(item.dim() == 2 for item in found):
            raise ValueError(
                f"The logits could be of shape {tuple(found[0].shape)}, for two classes, or be a later item of this "
                f"{type(output).__name__}. Make the model return them alone, or in a mapping under 'logits'."
            )
        if found := found or [item for item in floats if item.dim() > 2]:
            return found[0]
    raise TypeError(f"Found no logits in a {type(output).__name__}. Use a tensor, or an object with .logits.")


def is_one_logit(logits: Tensor) -> bool:
    """Whether these are a binary model's log-odds. One row's may have been squeezed to a scalar."""
    return logits.shape[1:] in ((), (1,))


def class_logits(output: Any) -> Tensor:
    """A column for each class. One logit ``z`` becomes ``(0, z)``, whose softmax ends in ``sigmoid(z)``."""
    logits = logits_of(output)
    return nn.functional.pad(logits.reshape(-1, 1), (1, 0)) if is_one_logit(logits) else logits


def call(model: Callable[..., Any], inputs: Any) -> Tensor:
    """The model's logits for those inputs, with a column for each class."""
    return class_logits(call_as_is(model, inputs))


def call_as_is(model: Callable[..., Any], inputs: Any) -> Tensor:
    """A mapping is passed as keywords, and a tuple or list as positional arguments."""
    if isinstance(inputs, Picked):
        return inputs.layout.take(call_as_is(model, inputs.inputs), inputs.positions)
    if isinstance(inputs, Mapping):
        return logits_of(model(**inputs))
    spread = type(inputs) in (tuple, list) and not all(isinstance(item, str) for item in inputs)
    return logits_of(model(*inputs) if spread else model(inputs))


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, Picked):
        return replace(inputs, inputs=map_tensors(function, inputs.inputs))
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    if type(inputs) in (tuple, list):
        return type(inputs)(map_tensors(function, value) for value in inputs)
    return inputs


def to_model(inputs: Any, model: nn.Module) -> Any:
    """Put inputs on the model's device, and floats in its precision."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weight is None:
        return inputs
    device, dtype, early = weight.device, weight.dtype, weight.is_cuda
    return map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None, non_blocking=early), inputs)


@contextmanager
def private_rng(seed: int) -> Iterator[None]:
    """Draw from ``seed``, then put torch's global random streams back."""
    with ExitStack() as undo:
        for generator in torch.default_generator, *torch.xpu.default_generators:  # a device not in use has none
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        for generator in torch.cuda.default_generators:
            # Seeding this one, or setting its state, would make cuDNN's RNNs rebuild their dropout state.
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state().manual_seed(seed))
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def evaluating(model: nn.Module, seed: int = 0) -> Iterator[None]:
    """Eval mode, no gradients and a private random stream; each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), private_rng(seed):
            yield
    finally:
        for module in training:
            module.training = True
