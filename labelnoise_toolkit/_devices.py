"""Work with an accelerator's tensors without waiting for it."""

import torch
from torch import Tensor

_SMALL_MASK = 2**14  # rows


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
        self._masks: dict[tuple[str, torch.device], list[Tensor]] = {}

    def note(self, bad: Tensor, fault: str) -> None:
        """A small mask is merely kept, which takes no kernel."""
        mask = bad if len(bad) <= _SMALL_MASK else bad.any(0, keepdim=True)
        self._masks.setdefault((fault, bad.device), []).append(mask)

    def report(self) -> None:
        noted, self._masks = self._masks, {}
        for (fault, _), masks in noted.items():
            if torch.cat(masks).any():
                raise ValueError(f"In a recent call, {fault} The labels of those rows were not trained on.")
