"""What a dataset hands to the runner."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, TensorDataset

_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def imagenet_scale(images: Tensor) -> Tensor:
    """Standardise values from 0 to 1 as pretrained models expect."""
    return (images - _MEAN.to(images)) / _STD.to(images)


@dataclass
class ImageFiles(Dataset[Tensor]):
    """Images that are read when needed. Indexed by a tensor, it gives a batch."""

    paths: list[str]
    resize: int
    size: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int | Tensor) -> Tensor:
        if isinstance(index, Tensor):
            return torch.stack([self[row] for row in index.tolist()])
        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.convert("RGB").resize((self.resize, self.resize), Image.Resampling.BILINEAR))
        crop = slice((self.resize - self.size) // 2, (self.resize + self.size) // 2)
        return imagenet_scale(torch.from_numpy(pixels[crop, crop]).permute(2, 0, 1) / 255)


@dataclass
class Augmented(Dataset[Tensor]):
    """Images that are changed anew whenever they are read. ``change`` takes a batch."""

    images: Tensor | ImageFiles
    change: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.change(self.images[index][None])[0]


@dataclass
class Rows:
    """``given`` is the noisy label that a verified row first had, where known. ``votes`` has a column an annotator."""

    x: Tensor | ImageFiles
    y: Tensor
    given: Tensor | None = None
    votes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> Rows:
        rows, x = torch.arange(len(self))[rows], self.x
        x = x[rows] if isinstance(x, Tensor) else ImageFiles([x.paths[i] for i in rows.tolist()], x.resize, x.size)
        return Rows(x, self.y[rows], *(None if column is None else column[rows] for column in (self.given, self.votes)))

    def dataset(self, augment: Callable[[Tensor], Tensor] | None = None) -> Dataset[Any]:
        x = self.x if augment is None else Augmented(self.x, augment)
        columns: list[Any] = [x, self.y] if self.given is None else [x, self.y, self.given]
        return TensorDataset(*columns) if isinstance(x, Tensor) else StackDataset(*columns)


@dataclass
class Task:
    """Methods get ``train`` and ``trusted`` alone. ``validation`` is spare training rows with their true labels."""

    classes: int
    train: Rows
    trusted: Rows
    test: Rows
    truth: Tensor | None = None
    validation: Rows | None = None


def draw(rows: Rows, *counts: int) -> list[Rows]:
    """Disjoint random parts of these sizes, the same in every run. A last size of 0 takes the rest."""
    if sum(counts) + (counts[-1] == 0) > len(rows):
        raise ValueError(f"There are {len(rows)} verified rows, too few for {counts}. Lower --set trusted= or test=.")
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    sizes = [*counts[:-1], counts[-1] or len(rows) - sum(counts)]
    return [rows[part] for part in order[: sum(sizes)].split(sizes)]


def require(*candidates: Path) -> Path:
    """The first of these paths that exists."""
    for path in candidates:
        if path.exists():
            return path
    raise FileNotFoundError(f"{' or '.join(map(str, candidates))} is missing. See the layouts in docs/benchmarks.md.")
