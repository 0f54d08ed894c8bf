"""Turn a model's outputs into class probabilities, whatever its last layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._models import call_as_is


def as_probabilities(outputs: Tensor, model: nn.Module, inputs: Any) -> Tensor:
    """``outputs`` are those of all the rows. ``inputs`` is one batch, which is run again if they leave a doubt."""
    if outputs.dim() > 2:
        raise ValueError(f"The model's output has shape {tuple(outputs.shape)}. Make it (rows, classes).")
    rounding = max(4 * torch.finfo(outputs.dtype).eps, 1e-4)
    values = outputs.float().reshape(len(outputs), -1)
    bounded = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] == 1:
        if bounded and _ends_in_sigmoid(model, inputs):
            return torch.cat([1 - values, values], 1)
        return torch.cat([-values, values], 1).sigmoid()
    if bounded and ((values.sum(1) - 1).abs() < rounding).all():
        return values / values.sum(1, keepdim=True)
    if bounded and _ends_in_sigmoid(model, inputs):
        raise ValueError("The model ends in a sigmoid for each class, as for multi-label data. Make it return logits.")
    return values.softmax(1)


class _Sigmoids(TorchFunctionMode):
    """Keeps the result of the last sigmoid that ran."""

    last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(name in getattr(func, "__name__", "") for name in ("sigmoid", "expit")):
            self.last = result
        return result


def _ends_in_sigmoid(model: nn.Module, inputs: Any) -> bool:
    """Logits can lie between 0 and 1 too, so the values alone do not tell."""
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("A scripted model's outputs from 0 to 1 may be logits or not. Pass the unscripted model.")
    with _Sigmoids() as seen:
        output = call_as_is(model, inputs)
    return seen.last is not None and torch.equal(seen.last.flatten().to(output), output.flatten())
