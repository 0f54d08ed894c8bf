"""Pick anchors on the device."""

import torch
from torch import Tensor


def confidence_ranks(predicted: Tensor, confidence: Tensor) -> Tensor:
    """The share of each row's predicted class that is strictly more confident. Ties share a rank, so order is moot."""
    level = torch.searchsorted((-confidence).sort().values, -confidence)
    span = len(predicted) + 1
    keys = predicted * span + level
    ordered = keys.sort().values
    start, end = torch.searchsorted(ordered, predicted * span), torch.searchsorted(ordered, (predicted + 1) * span)
    return (torch.searchsorted(ordered, keys) - start) / (end - start)
