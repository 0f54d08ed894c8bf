"""Read the saved state of formats 1 and 2, which was one flat dict."""

import torch

from .._state import State, under


def teacher_entries(old: State) -> State:
    """The slow copy of the weights becomes the teacher."""
    if "encoder_count" not in old:
        return {}
    weights = {
        f"teacher.weights.{k}": value for k, value in under(old, "encoder.").items() if value.is_floating_point()
    }
    return {**weights, "teacher.updated": old.get("refreshed_count", torch.tensor(0)) + 1}
