"""Learned state that nests, saves and loads as any module's does, but is not held in buffers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._compat import FreeKeys, as_plain, as_resizable

type State = dict[str, Tensor]
_SMALL = 2**16  # entries


class Stateful(FreeKeys):
    """A module whose attributes named in ``saved`` are part of its ``state_dict``.

    Buffers would not do: ``.half()`` rounds them, DistributedDataParallel overwrites them with the first process's,
    and their shapes must be known before the first batch. An attribute may be

    - a tensor, which follows the module to its device and keeps its precision. It is `unset` until it has a shape;
    - an int, which stays on the host, where reading it is free;
    - a dict of tensors.

    Tensors that are also named in ``hosted`` stay on the CPU, and only those in ``may_be_half`` may have 16 bits.
    State that holds a NaN or an infinity is refused at loading.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    hosted: ClassVar[tuple[str, ...]] = ()
    may_be_half: ClassVar[tuple[str, ...]] = ()

    def check_saved(self, state: State) -> None:
        """Raise ValueError if this module's own entries, less their prefix, were learned on other data."""

    def home(self, device: torch.device) -> torch.device:
        """Where the state lives when the logits are on ``device``."""
        return device

    def move(self, device: torch.device) -> None:
        """Move this module's own state, and not its children's."""
        device = self.home(device)
        with torch.inference_mode(False):  # a copy made during validation must still be trainable
            for name in self.saved:
                value = getattr(self, name)
                if isinstance(value, Tensor) and name not in self.hosted:
                    setattr(self, name, _moved(value, device))
                elif isinstance(value, dict):
                    setattr(self, name, {key: _moved(tensor, device) for key, tensor in value.items()})

    def parts(self) -> Iterator[tuple[str, Stateful]]:
        """This module and every stateful one inside it, each with the prefix of its keys."""
        for name, module in self.named_modules():
            if isinstance(module, Stateful):
                yield name + "." * bool(name), module

    def entries(self) -> State:
        """What this module saves itself, without a prefix."""
        entries = {}
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, dict):
                entries.update({f"{name}.{key}": tensor for key, tensor in value.items()})
            else:
                entries[name] = value if isinstance(value, Tensor) else torch.tensor(value)
        return entries

    def _free_keys(self) -> Iterable[str]:
        return self.saved

    def own_entries(self, state: State, prefix: str) -> State:
        return {key: value for key, value in under(state, prefix).items() if key.partition(".")[0] in self.saved}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        values = (getattr(self, name) for name in self.saved)
        tensors = (t for value in values for t in (value.values() if isinstance(value, dict) else [value]))
        first = next((tensor for tensor in tensors if isinstance(tensor, Tensor)), None)
        if first is not None:
            self.move(fn(torch.empty(0, device=first.device)).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, value in self.entries().items():
            # safetensors refuses tensors that share memory or are not contiguous.
            own = value.clone(memory_format=torch.contiguous_format) if value.numel() < _SMALL else value.contiguous()
            destination[prefix + key] = as_resizable(own)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    @torch.inference_mode(False)
    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        own = {key: as_plain(value).detach() for key, value in self.own_entries(state_dict, prefix).items()}
        for name in self.saved:
            old = getattr(self, name)
            if isinstance(old, dict):
                setattr(self, name, {key: value.clone() for key, value in under(own, name + ".").items()})
            elif name in own and isinstance(old, int):
                setattr(self, name, int(own[name]))
            elif name in own:
                value = own[name].to(old.dtype) if name in self.hosted else own[name]
                setattr(self, name, _moved(value, old.device, copy=True))
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in own}
        super()._load_from_state_dict(rest, prefix, *arguments)


def _moved(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """MPS has no float64, which state that was learned elsewhere may be in."""
    narrow = device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if narrow else tensor).to(device, copy=copy)


def unset() -> Tensor:
    """The value of a tensor whose shape the data has yet to show."""
    return torch.empty(0)


def is_set(tensor: Tensor) -> bool:
    return tensor.numel() > 0


def under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
