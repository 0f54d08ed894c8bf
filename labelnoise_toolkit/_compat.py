"""Every use of torch's private attributes, and of the names of its autograd nodes. Each has no public route."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
lazy from torch.distributed.checkpoint.metadata import MetadataIndex
lazy from torch.distributed.checkpoint.planner import WriteItem, WriteItemType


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


def is_sigmoid_output(output: Tensor) -> bool:
    """Whether a sigmoid made it, before any reshaping or cast. Without a graph there is no telling."""
    node: Any = output.grad_fn
    while type(node).__name__.startswith(("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "ToCopy")):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith("SigmoidBackward")


def weights_behind(output: Tensor) -> set[Tensor]:
    """The leaves that a backward pass from ``output`` reaches."""
    return {node.variable for node in _graph_nodes(output) if hasattr(node, "variable")}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are in a ``state_dict``. The others are caches, which may change their shape."""
    caches = {module._buffers.get(name) for module in model.modules() for name in module._non_persistent_buffers_set}
    return {name: buffer for name, buffer in model.named_buffers() if buffer not in caches}


def plain_name(name: str) -> str:
    """A weight's name without the step that torch's wrapper for activation checkpointing adds."""
    return name.replace("_checkpoint_wrapped_module.", "")


def frozen_buffers(model: nn.Module) -> set[Tensor]:
    """The matrices of layers that keep their weight in a buffer, as frozen and quantised ones do."""
    layers = (module for module in model.modules() if module._buffers.keys() & {"weight", "qweight"})
    return {buffer for layer in layers for buffer in layer.buffers(recurse=False) if buffer.dim() > 1}


@contextmanager
def borrowed(model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Run the model itself with stand-in tensors, and on copies of its other buffers that are not frozen weights.

    Unlike a functional copy, this keeps ties, hooks and any ``forward`` that was set on an instance.
    """
    swapped, stand_ins = [], {buffer: buffer for buffer in frozen_buffers(model)} | dict(stand_ins)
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


class Resizable(Tensor):
    """An entry of a ``state_dict`` that torch.distributed.checkpoint can load into one of another shape.

    That library fills tensors in place, but replaces whatever it stored as bytes. Copies and pickles are plain tensors.
    """

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_plain(self).cpu().__reduce_ex__(protocol)  # else every process would load it to the saver's device

    def __deepcopy__(self, memo: Any) -> Tensor:
        return as_plain(self).clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(as_plain(self))


def as_resizable(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Resizable) if type(tensor) is Tensor else tensor


def as_plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Resizable) else tensor


class _AnyPath:
    def __getattr__(self, name: str) -> _AnyPath:
        if name.startswith("__") or name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


class FreeKeys(nn.Module):
    """A module with ``state_dict`` keys that are no path of attributes, which torch.distributed.checkpoint expects."""

    _any_path = _AnyPath()

    def _free_keys(self) -> Iterable[str]:
        """Their first parts."""
        raise NotImplementedError

    def _fqn_modifiers(self) -> dict[str, str]:
        return dict.fromkeys(self._free_keys(), "_any_path")
