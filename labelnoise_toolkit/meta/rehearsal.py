"""Run the live model on trusted rows, to find what is wrong with them before it matters."""

import torch
from torch import Tensor

from .._compat import borrowed, is_sharded
from .._models import to_model
from .features import FeatureReader
from .trusted import TrustedSet

_LEAST_BATCH = 32


def try_trusted(
    trusted: TrustedSet, reader: FeatureReader, count: int, classes: int, batch_size: int
) -> tuple[Tensor, Tensor]:
    """The logits and the true classes of the first ``count`` rows, on the host."""
    model, logits, true = reader.model, [], []
    size = _LEAST_BATCH if is_sharded(model) else max(batch_size, _LEAST_BATCH)  # FSDP needs equally many passes
    with borrowed(model, {}):
        for whole in trusted.batches(0, count, size, classes):
            batch = whole.thinned(min(count, len(trusted)))
            try:
                logits.append(reader.read(to_model(batch.inputs, model)).logits)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, IndexError) as error:
                raise ValueError(
                    f"The model cannot run on the trusted rows ({error}). Give them the form of the training inputs."
                ) from error
            if logits[-1].shape != (len(batch.true), classes):
                raise ValueError(
                    f"The model makes logits of shape {tuple(logits[-1].shape)} from {len(batch.true)} trusted rows, "
                    f"not one row of {classes} for each. Give them the form of the training inputs."
                )
            true.append(batch.true)
    return torch.cat(logits).cpu(), torch.cat(true).cpu()
