"""The datasets that fit in memory and have true labels: CIFAR-10 and Fashion-MNIST."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm
lazy from transformers import AutoModel

import labelnoise_toolkit as lt
from examples import sources

from ..models import DEVICE, build
from ..settings import Settings, digest
from ..store import cached
from .task import Rows, Task, draw, imagenet_scale

DIAZ_STEELE = {
    "flip50": [[0.5, 0.2, 0.3], [0.3, 0.5, 0.2], [0.2, 0.3, 0.5]],
    "flip60": [[0.4, 0.3, 0.3], [0.3, 0.4, 0.3], [0.3, 0.3, 0.4]],
}
_SPARE = 2000  # noisy rows set aside for trusting, so that the noise is the same whatever the trusted set's size


def cifar10(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """CIFAR-10 with synthetic noise."""
    return _task(*_read(sources.cifar10, folder), None, settings, seed, cache)


def cifar10n(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """CIFAR-10 with the worst of CIFAR-10N's crowd labels, 40% wrong."""
    return _task(*_read(sources.cifar10, folder), sources.cifar10n(folder), settings, seed, cache)


def fashion(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Fashion-MNIST with synthetic noise."""
    return _task(*_read(sources.fashion_mnist, folder), None, settings, seed, cache)


def cifar3(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Diaz and Steele's CIFAR task, reconstructed: airplane, automobile and cat."""
    return _task(*_read(sources.cifar10, folder, [0, 1, 3]), None, settings, seed, cache)


def fashion3(folder: Path, settings: Settings, seed: int, cache: Path) -> Task:
    """Diaz and Steele's Fashion-MNIST task, reconstructed with the first three classes; theirs are unknown."""
    return _task(*_read(sources.fashion_mnist, folder, [0, 1, 2]), None, settings, seed, cache)


def _read(source: Any, folder: Path, classes: list[int] | None = None) -> tuple[Rows, Rows]:
    def part(train: bool) -> Rows:
        x, y = source(folder, train)
        if classes is None:
            return Rows(x, y)
        rows, renumbered = (y[:, None] == torch.tensor(classes)).nonzero(as_tuple=True)
        return Rows(x[rows], renumbered)

    return part(True), part(False)


def _task(train: Rows, test: Rows, real: Tensor | None, settings: Settings, seed: int, cache: Path) -> Task:
    """With ``rows``, trusted rows come from the noisy pool. Without, from the test set, as in the thesis."""
    classes, rows = int(train.y.max()) + 1, settings.rows or len(train)
    spare = max(settings.trusted, _SPARE) if settings.rows and settings.trusted else 0
    if rows + settings.trusted * bool(spare) > len(train):
        raise ValueError(f"{settings.dataset} has {len(train)} rows. Lower --set rows= or trusted=.")
    pool, validation = train[: rows + spare], train[rows + spare :][-5000:]
    given = _corrupt(pool, real, classes, settings, seed, cache)
    if settings.encoder:
        pool, test, validation = _encode(pool, settings, cache), _encode(test, settings, cache), validation[:0]
    if settings.rows:
        trusted = Rows(pool.x, pool.y, given)[rows : rows + settings.trusted]
    else:
        trusted, test = draw(test, settings.trusted, settings.test)
    return Task(classes, Rows(pool.x, given)[:rows], trusted, test, pool.y[:rows], validation or None)


def _corrupt(pool: Rows, real: Tensor | None, classes: int, settings: Settings, seed: int, cache: Path) -> Tensor:
    if settings.noise == "real":
        return pool.y if real is None else real[: len(pool)]
    if settings.noise in DIAZ_STEELE:
        return lt.ClassDependentNoiser(DIAZ_STEELE[settings.noise], seed).corrupt(pool.y)
    match = re.fullmatch(r"(uniform|pair|feature)(\d\d?)", settings.noise)
    if match is None:
        raise ValueError(
            f"Unknown noise {settings.noise!r}. Use real, flip50, or such as uniform40, pair40, feature60."
        )
    kind, rate = match[1], int(match[2]) / 100
    if kind == "uniform":
        return lt.UniformNoiser(rate, seed).corrupt(pool.y)
    if kind == "pair":
        return lt.ClassDependentNoiser(lt.pair_flip_matrix(classes, rate), seed).corrupt(pool.y)
    # One teacher serves every seed, as the thesis has one file of labels for each rate.
    noiser = lt.FeatureDependentNoiser(rate, 0, model=lambda: build(settings, pool.x[0].shape, classes))
    name = digest(settings.dataset, settings.model, settings.noise, _fingerprint(pool))
    return cached(cache / f"noise-{name}.pt", lambda: noiser.corrupt(pool.y, features=pool.x))


def _encode(rows: Rows, settings: Settings, cache: Path) -> Rows:
    """Each row's pooled features, standardised within the row."""

    @torch.no_grad()
    def features() -> Tensor:
        model, parts = AutoModel.from_pretrained(settings.encoder).to(DEVICE).eval(), []
        for index in tqdm(torch.arange(len(rows)).split(64), desc="encoding", disable=None, leave=False):
            pixels = sources.CIFAR_MEAN + sources.CIFAR_STD * rows.x[index].to(DEVICE)
            images = imagenet_scale(F.interpolate(pixels, settings.size, mode="bicubic"))
            parts.append(model(images).pooler_output.flatten(1).cpu())
        return F.layer_norm(torch.cat(parts), parts[0].shape[1:])

    if not settings.dataset.startswith("cifar"):
        raise ValueError(f"An encoder takes CIFAR's colour images, not {settings.dataset}. Leave encoder= out.")
    name = digest(settings.encoder, settings.size, _fingerprint(rows))
    return Rows(cached(cache / f"features-{name}.pt", features), rows.y)


def _fingerprint(rows: Rows) -> str:
    return digest(rows.y.tolist(), rows.x[0].flatten()[:16].tolist())
