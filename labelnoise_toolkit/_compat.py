"""Every use of torch's private attributes, and of the names of its autograd nodes. Each has no public route."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel, DataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass the model that you train.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP holds any of the weights, which then cannot be swapped."""
    return any(hasattr(module, "reshard") or hasattr(module, "_flat_param") for module in model.modules())


def _graph_nodes(output: Tensor) -> set[Any]:
    """The autograd nodes behind a tensor."""
    seen, stack = set(), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return seen


def has_reentrant_checkpoint(output: Tensor) -> bool:
    return any(type(node).__name__ == "CheckpointFunctionBackward" for node in _graph_nodes(output))


def weights_behind(output: Tensor) -> set[Tensor]:
    """The leaves that a backward pass from ``output`` reaches."""
    return {node.variable for node in _graph_nodes(output) if hasattr(node, "variable")}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are in a ``state_dict``. The others are caches, which may change their shape."""
    caches = {module._buffers.get(name) for module in model.modules() for name in module._non_persistent_buffers_set}
    return {name: buffer for name, buffer in model.named_buffers() if buffer not in caches}


@contextmanager
def borrowed(model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Run the model itself with stand-in tensors, and on copies of its other buffers.

    Unlike a functional copy, this keeps ties, hooks and any ``forward`` that was set on an instance.
    """
    swapped = []
    try:
        for module in model.modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for slots in tables:
                for name, tensor in slots.items():
                    if tensor is not None and (slots is module._buffers or tensor in stand_ins):
                        swapped.append((slots, name, tensor))
                        slots[name] = stand_ins[tensor] if tensor in stand_ins else tensor.clone()
        yield
    finally:
        for slots, name, tensor in swapped:
            slots[name] = tensor
