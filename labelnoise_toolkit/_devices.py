"""Work with an accelerator's tensors without waiting for it."""

import torch
from torch import Tensor


def check_available(device: torch.device, name: str) -> None:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"{name} is '{device}', which torch cannot use here. Pass 'cpu', or leave it out.") from error


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without a wait."""
    return tensor.is_cpu


def send(tensor: Tensor, like: Tensor) -> Tensor:
    """``tensor`` on the device of ``like``. Only CUDA is known to finish with the source before the call returns."""
    return tensor.to(like.device, non_blocking=like.is_cuda)


def fetch(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on another device, with a single wait: the last copy's, which is queued behind the rest."""
    *first, last = tensors
    return [tensor.to(device, non_blocking=tensor.is_cuda and last.is_cuda) for tensor in first] + [last.to(device)]


class LateFaults:
    """Remembers, on the device, that a call had bad values, until they can be read and reported."""

    def __init__(self) -> None:
        self._found: dict[str, Tensor] = {}

    def note(self, bad: Tensor, fault: str) -> None:
        found, before = bad.any(), self._found.get(fault)
        self._found[fault] = found if before is None else found | before.to(found.device)

    def report(self) -> None:
        noted, self._found = self._found, {}
        for fault, found in noted.items():
            if found:
                raise ValueError(f"In a recent call, {fault} The labels of those rows were not trained on.")
