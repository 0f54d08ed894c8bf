"""Tell whether saved state is still as it was saved, without knowing what its entries mean."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from ._state import State, is_set

INCOMPLETE = "The state has entries missing or added. Pass all of what criterion.state_dict() gave."
_REMEDY = "Load an earlier checkpoint, or one that has not been edited or cast."


def digest(*names: str) -> int:
    return zlib.crc32(" ".join(sorted(names)).encode())


def layout(entries: State) -> Tensor:
    """A number for each entry's name and shape. Most shapes come from the data, so only this can vouch for them."""
    return torch.tensor(sorted(_signature(key, value) for key, value in entries.items()), dtype=torch.long)


def check_layout(entries: State, saved: Tensor) -> None:
    if len(entries) != saved.numel():
        raise ValueError(INCOMPLETE)
    signatures = set(saved.flatten().tolist())
    for key, value in entries.items():
        if _signature(key, value) not in signatures:
            raise ValueError(f"The state's {key} was not saved as {value.dtype} of shape {_shape(value)}. {_REMEDY}")


def check_shapes(entries: State, shapes: Mapping[str, torch.Size]) -> None:
    """For state without a layout: hold the entries to those shapes that are known."""
    for key, value in entries.items():
        if shapes.get(key, value.shape) != value.shape:
            raise ValueError(f"The state's {key} has shape {_shape(value)}, not {tuple(shapes[key])}. {_REMEDY}")


def check_values(entries: State) -> None:
    for key, value in entries.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"The state's {key} is a {type(value).__name__}, not a tensor. {_REMEDY}")
        # The extremes show any NaN or infinity, and need no scratch copy of a large table.
        if value.is_floating_point() and is_set(value) and not torch.stack(value.aminmax()).isfinite().all():
            raise ValueError(f"The state's {key} holds a NaN or infinity. {_REMEDY}")


def check_precision(entries: State, may_be_half: tuple[str, ...]) -> None:
    for key, value in entries.items():
        if value.is_floating_point() and value.element_size() < 4 and key not in may_be_half:
            raise ValueError(f"The state's {key} has been cast to {value.dtype}. Cast only the model's weights.")


def _signature(key: str, value: Tensor) -> int:
    return digest(f"{key} {_shape(value)} {value.is_floating_point()}")


def _shape(value: Tensor) -> tuple[int, ...]:
    return tuple(value.shape)
