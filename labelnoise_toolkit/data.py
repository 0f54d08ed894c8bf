"""Helpers between a user's data and the toolkit."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from tqdm.auto import tqdm

from ._compat import unwrap
from ._models import call, evaluating, to_model

LABEL_KEYS = ("labels", "label")


class IndexedDataset(Dataset[Any]):
    """Add each row's position: ``(x, y)`` becomes ``(x, y, i)``, and a mapping gains the key ``"index"``.

    Wrap a dataset after splitting it, so that positions match the labels given to `SoftLabelBank`.

    >>> IndexedDataset([("a", 1), ("b", 0)])[1]
    ('b', 0, 1)
    """

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"IndexedDataset needs a dataset with rows by position, not a {type(dataset).__name__}. "
                "Wrap the dataset, not its loader. For a stream use MetaLabelNet, which needs no index."
            )
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        row = self.dataset[index]
        index = int(index) % len(self)
        if isinstance(row, Mapping):
            return {**row, "index": index}
        return (*row, index) if isinstance(row, tuple | list) else (row, index)


def model_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping without the entries that are meant for the criterion."""
    return {key: value for key, value in batch.items() if key not in (*LABEL_KEYS, "given", "index")}


def split_batch(batch: Any) -> tuple[Any, Any, Any]:
    """The inputs, targets and index of a tuple or mapping; None for those that it lacks."""
    if isinstance(batch, Mapping):
        return model_inputs(batch), batch.get("labels", batch.get("label")), batch.get("index")
    parts = [*batch, None, None] if isinstance(batch, tuple | list) else [batch, None, None]
    return parts[0], parts[1], parts[2]


def ordered_batches(loader: Any, *, indexed_may_shuffle: bool = False) -> Iterable[Any]:
    """Batches whose rows come in the dataset's order, all of them."""
    if type(loader) is TensorDataset:  # slices spare the collation, which costs more than a small model
        return list(zip(*(tensor.split(256) for tensor in loader.tensors if len(tensor))))
    if isinstance(loader, Dataset):
        return DataLoader(loader, 256)
    if isinstance(loader, DataLoader) and not (indexed_may_shuffle and isinstance(loader.dataset, IndexedDataset)):
        shuffled = hasattr(loader.sampler, "generator") or getattr(loader.sampler, "shuffle", False)
        if loader.drop_last or shuffled:
            raise ValueError(
                "The loader shuffles or drops rows, so the results would not line up with the labels. "
                "Build it with shuffle=False and drop_last=False."
            )
    return loader


def predict_probs(
    model: nn.Module, loader: Iterable[Any] | Dataset[Any], *, progress: bool = True
) -> NDArray[np.float32]:
    """The model's class probabilities for each row of a loader, in order. The model's modes are kept.

    Args:
        model: Any classifier. Batches are moved to its device.
        loader: A dataset, or a loader that neither shuffles nor drops rows. It yields inputs, tuples that start with
            them, or mappings.
        progress: Show a progress bar.
    """
    parts, model, batches = [], unwrap(model), ordered_batches(loader)
    with evaluating(model):
        for batch in tqdm(batches, desc="predicting", disable=None if progress else True, leave=False):
            parts.append(call(model, to_model(split_batch(batch)[0], model)).float().softmax(1).cpu())
    if not parts:
        raise ValueError("The loader gave no batches. Check that it is neither empty nor a used-up iterator.")
    return torch.cat(parts).numpy()
