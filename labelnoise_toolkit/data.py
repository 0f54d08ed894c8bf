"""Helpers between a user's data and the toolkit."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from tqdm.auto import tqdm

from ._arrays import is_tensor, to_numpy
from ._compat import unwrap
from ._models import call_as_is, evaluating, private_rng, to_model
from ._outputs import as_probabilities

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
    """The inputs, targets and index of a tuple or mapping; None for those that it lacks. A tuple's index comes last."""
    if isinstance(batch, Mapping):
        return model_inputs(batch), batch.get("labels", batch.get("label")), batch.get("index")
    parts = batch if isinstance(batch, tuple | list) else [batch]
    return parts[0], parts[1] if len(parts) > 1 else None, parts[-1] if len(parts) > 2 else None


def ordered_batches(loader: Any, *, indexed_may_shuffle: bool = False) -> Iterable[Any]:
    """Batches whose rows come in the dataset's order, each once.

    With ``indexed_may_shuffle`` the caller reads the rows' index: those of an `IndexedDataset` may come in any order,
    and other rows lose a last item that is no index.
    """
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    indexed = indexed_may_shuffle and isinstance(dataset, IndexedDataset)
    if type(loader) is TensorDataset:  # slices spare the collation, which costs more than a small model
        loader = list(zip(*(tensor.split(256) for tensor in loader.tensors if len(tensor))))
    elif isinstance(loader, Dataset):
        loader = DataLoader(loader, 256)
    elif isinstance(loader, DataLoader) and not indexed and not _is_in_order(loader):
        raise ValueError(
            "The loader shuffles, repeats or drops rows, so the results would not line up with the labels. "
            "Pass its dataset, or build it with shuffle=False, drop_last=False and no sampler."
        )
    return _without_false_index(loader) if indexed_may_shuffle and not indexed else loader


def _is_in_order(loader: DataLoader[Any]) -> bool:
    if not loader.in_order and loader.num_workers > 1:
        return False
    if isinstance(loader.dataset, IterableDataset):
        return not loader.drop_last
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    # A short shuffle can come out in order by luck, and a sampler that is an iterator cannot be read twice.
    for part in sampler, getattr(sampler, "sampler", None):
        if hasattr(part, "generator") or getattr(part, "shuffle", False) is True or isinstance(part, Iterator):
            return False
    with private_rng(0):
        rows = [row for batch in sampler for row in np.atleast_1d(batch).tolist()]
    return rows == list(range(len(loader.dataset)))  # type: ignore[arg-type]


def _without_false_index(batches: Iterable[Any]) -> Iterator[Any]:
    """A row's last item is its index only if it is a whole number that no other row has, unlike a group or a weight."""
    seen: set[int] = set()
    is_index = None
    for batch in batches:
        if isinstance(batch, tuple | list) and len(batch) > 2:
            last, before = to_numpy(batch[-1] if is_tensor(batch[-1]) else None), len(seen)
            whole = last.ndim == 1 and last.dtype.kind in "iu"
            seen.update(last.tolist() if whole else ())
            distinct = whole and len(seen) == before + len(last)
            is_index = distinct if is_index is None else is_index
            if is_index and not distinct:
                raise ValueError("The rows' last item repeats, so it is no index. Wrap the dataset in IndexedDataset.")
            batch = batch if is_index else batch[:2]
        yield batch


def predict_probs(
    model: nn.Module, loader: Iterable[Any] | Dataset[Any], *, progress: bool = True
) -> NDArray[np.float32]:
    """The model's class probabilities for each row of a loader, in order. The model's modes are kept.

    Args:
        model: Any classifier. Batches are moved to its device. It may end in logits, a softmax or a log-softmax. One
            output, with or without a sigmoid, gives two columns.
        loader: A dataset, or a loader that gives each row once, in order. It yields inputs, tuples that start with
            them, or mappings.
        progress: Show a progress bar.
    """
    parts, model, batches = [], unwrap(model), ordered_batches(loader)
    with evaluating(model):
        for batch in tqdm(batches, desc="predicting", disable=None if progress else True, leave=False):
            inputs = to_model(split_batch(batch)[0], model)
            parts.append(torch.atleast_1d(call_as_is(model, inputs)).cpu())
        if not parts:
            raise ValueError("The loader gave no batches. Check that it is neither empty nor a used-up iterator.")
        return as_probabilities(torch.cat(parts), model, inputs).numpy()
