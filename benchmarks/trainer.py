"""The one training loop. A method is a series of stages, and a stage resumes at the step where it stopped."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from labelnoise_toolkit import Criterion

from .datasets.task import ImageFiles, Rows
from .models import DEVICE, build
from .settings import Run, Settings, digest
from .store import lock, save

_SAVE_EVERY = 60  # seconds
_RISING_SHARE = 0.05
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": lambda *args, **options: torch.optim.SGD(*args, momentum=0.9, **options),  # type: ignore[misc]
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class OutOfTime(Exception):
    """The time is up, and the stage is saved."""


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, target: Tensor, **_: Any) -> Tensor:
        return F.cross_entropy(logits, target, reduction="sum") / (target >= 0).sum().clamp(min=1)


class Trainer:
    """What a method is given. It holds neither test rows nor the true labels of training rows."""

    def __init__(self, run: Run, train: Rows, trusted: Rows, classes: int, cache: Path, deadline: float) -> None:
        self.run, self.settings, self.cache, self.deadline = run, run.settings, cache, deadline
        self.train, self.trusted, self.classes = train, trusted, classes
        self.seconds = 0.0
        self.drift: list[float] = []

    def model(self, number: int = 0) -> nn.Module:
        torch.manual_seed(1000 * number + self.run.seed)
        return build(self.settings, self.train.x[0].shape, self.classes)

    def steps_per_epoch(self, rows: Rows) -> int:
        return max(len(rows) // self.settings.batch, 1)

    def warmup_steps(self, share: float) -> int:
        return int(share * self.settings.epochs * self.steps_per_epoch(self.train))

    def fit(
        self,
        stage: str,
        model: nn.Module,
        rows: Rows,
        criterion: nn.Module | None = None,
        *,
        length: float = 1.0,
        lr_scale: float = 1.0,
        shared: bool = False,
        soft_labels: Callable[[], Tensor] | None = None,
    ) -> nn.Module:
        """Train for the share ``length`` of the epochs, with the whole schedule fitted into them.

        A ``shared`` stage is kept for other methods. ``soft_labels`` is read after each epoch, to measure drift.
        """
        settings, criterion = self.settings, (criterion or CrossEntropy()).to(DEVICE)
        if settings.optimizer not in _OPTIMIZERS:
            raise ValueError(f"There is no optimizer {settings.optimizer!r}. Choose from {list(_OPTIMIZERS)}.")
        optimizer = _OPTIMIZERS[settings.optimizer](model.parameters(), weight_decay=settings.weight_decay)
        parts: dict[str, Any] = {"model": model, "criterion": criterion, "optimizer": optimizer}
        per_epoch = self.steps_per_epoch(rows)
        total = math.ceil(length * settings.epochs) * per_epoch
        recipe = replace(settings, noise="real", trusted=0).chosen()  # those two act only through the rows' labels
        owner = f"shared-{digest(recipe, self.run.seed, rows.y.tolist())}" if shared else self.run.key
        path = self.cache / f"{owner}-{stage}.pt"
        with lock(path):
            state = self._restore(path, parts)
            model.train()
            saved_at = tick = time.time()
            batches = self._shuffled(rows, state["step"], total)
            for inputs, target, index in tqdm(
                batches, f"{self.run} {stage}", total - state["step"], False, disable=None
            ):
                progress = state["step"] / total
                lr = lr_scale * settings.lr * pace(settings, state["step"], total)
                optimizer.param_groups[0]["lr"] = lr
                inputs = augment(inputs, settings.flips, settings.shift)
                schedule = {} if isinstance(criterion, Criterion) else {"progress": progress, "lr": lr}  # for rivals
                with _autocast(self.settings):
                    loss = criterion(model(inputs), target, inputs=inputs, index=index, **schedule)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                state["step"] += 1
                state["seconds"] += time.time() - tick
                if soft_labels is not None and state["step"] % per_epoch == 0:
                    before, state["labels"] = state["labels"], soft_labels().cpu()
                    if before is not None:
                        state["drift"].append((state["labels"] - before).abs().mean().item())
                late = time.time() > self.deadline
                if late or state["step"] == total or time.time() > saved_at + _SAVE_EVERY:
                    save(state | {"rng": _rng().get_rng_state()} | {k: v.state_dict() for k, v in parts.items()}, path)
                    saved_at = time.time()
                if late and state["step"] < total:
                    raise OutOfTime
                tick = time.time()
        self.seconds, self.drift = self.seconds + state["seconds"], state["drift"]
        return model

    def _restore(self, path: Path, parts: dict[str, Any]) -> dict[str, Any]:
        _rng().manual_seed(self.run.seed)
        if not path.exists():
            return {"step": 0, "seconds": 0.0, "labels": None, "drift": []}
        state = torch.load(path, "cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(state.pop(name))
        _rng().set_rng_state(state.pop("rng"))
        return state

    def _shuffled(self, rows: Rows, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of even size, in an order that depends on the seed and the epoch alone."""
        per_epoch, labels = self.steps_per_epoch(rows), rows.y.to(DEVICE)
        for epoch in range(start // per_epoch, stop // per_epoch):
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(10_000 * self.run.seed + epoch))
            skipped = max(start - epoch * per_epoch, 0)
            indices = order.to(DEVICE).tensor_split(per_epoch)[skipped:]
            for inputs, index in zip(_read(rows.x, indices), indices):
                yield inputs, labels[index], index

    @torch.no_grad()
    def logits(self, model: nn.Module, rows: Rows) -> Tensor:
        model.eval()
        with _autocast(self.settings):
            return torch.cat([model(x).float().cpu() for x in _read(rows.x, torch.arange(len(rows)).split(256))])

    def clear(self) -> None:
        """Delete this run's checkpoints."""
        for path in self.cache.glob(f"{self.run.key}-*"):
            path.unlink()


def pace(settings: Settings, step: int, steps: int) -> float:
    """The factor on the learning rate."""
    if settings.cosine:
        return min((step + 1) / (_RISING_SHARE * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    return 0.1 ** sum(step / steps >= cut for cut in settings.cuts)


def _read(x: Tensor | ImageFiles, indices: Iterable[Tensor]) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        return (x.index_select(0, index.to(x.device)).to(DEVICE) for index in indices)
    batches = [index.cpu() for index in indices]
    workers = min(os.cpu_count() or 1, 8, len(batches) // 32)
    loader = DataLoader(
        x, None, sampler=batches, num_workers=workers, pin_memory=DEVICE == "cuda", generator=torch.Generator()
    )
    return (batch.to(DEVICE, non_blocking=True) for batch in loader)


def augment(images: Tensor, flips: tuple[int, ...], shift: int) -> Tensor:
    """Flip and shift each image on its own, in one gather."""
    if not flips and not shift:
        return images
    rows, device, positions = len(images), images.device, []
    for axis in (2, 3):
        size = images.shape[axis]
        position = torch.arange(size, device=device) + torch.randint(2 * shift + 1, (rows, 1), device=device)
        mirrored = (torch.rand(rows, 1, device=device) < 0.5) & (axis in flips)
        positions.append(position.flip(1).where(mirrored, position))
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, shift, shift, shift, shift)).contiguous()
    lines = torch.arange(rows, device=device)[:, None] * padded.shape[1] + positions[0]
    pixels = lines[:, :, None] * padded.shape[2] + positions[1][:, None]
    return padded.flatten(0, 2).index_select(0, pixels.flatten()).view(*pixels.shape, -1).permute(0, 3, 1, 2)


def uses_bfloat16(settings: Settings) -> bool:
    """A processor without the instructions would emulate them, many times slower than it runs float32."""
    native = any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    return DEVICE == "cuda" or (settings.bfloat16 and native)


def _autocast(settings: Settings) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bfloat16(settings))


def _rng() -> Any:
    """Augmentation and dropout draw on the device."""
    return torch.cuda if DEVICE == "cuda" else torch
