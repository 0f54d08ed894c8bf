"""Train the teacher and the student whose scores drive feature-dependent noise."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange

from .._arrays import as_features, to_numpy
from .._models import call, mlp, private_rng
lazy from .feature_dependent import FeatureDependentNoiser

_LEAST_STEPS = 200


def distillation_loss(logits: Tensor, target: Tensor, teacher: Tensor, temperature: float, alpha: float) -> Tensor:
    """Eq. 4.3, with the student tempered too and, as in the thesis, no temperature-squared factor."""
    soft = F.cross_entropy(logits / temperature, (teacher / temperature).softmax(1))
    return alpha * F.cross_entropy(logits, target) + (1 - alpha) * soft


def distil(
    settings: FeatureDependentNoiser, features: Any, true: NDArray[Any], classes: int, seed: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The teacher's and the student's logits for every row."""
    flat, y, model = as_features(features, len(true)), torch.tensor(true).long(), settings.model
    if model is None:
        scale = flat.std(0)
        x = torch.tensor((flat - flat.mean(0)) / np.where(scale > 0, scale, 1), dtype=torch.float32)
    else:
        array = to_numpy(features)
        x = torch.tensor(flat if array.dtype == object else np.ascontiguousarray(array))

    def build() -> nn.Module:
        if model is None:
            return mlp(x.shape[1], (256,), classes)
        return copy.deepcopy(model) if isinstance(model, nn.Module) else model()

    def student_loss(logits: Tensor, rows: Tensor) -> Tensor:
        hard, soft = y[rows].to(logits.device), teacher[rows].to(logits)
        return distillation_loss(logits, hard, soft, settings.temperature, settings.alpha)

    def teacher_loss(logits: Tensor, rows: Tensor) -> Tensor:
        if logits.shape[1:] != (classes,):
            raise ValueError(
                f"The model's output has shape {tuple(logits.shape)}, for labels with {classes} classes. "
                "Give it one logit a class, or pass classes= with the label of each output."
            )
        return F.cross_entropy(logits, y[rows].to(logits.device))

    epochs = max(settings.epochs, math.ceil(_LEAST_STEPS / math.ceil(len(x) / settings.batch_size)))
    with private_rng(seed), torch.enable_grad():
        teacher = _train(settings, build(), x, teacher_loss, epochs, "teacher")
        student = _train(settings, build(), x, student_loss, 2 * epochs, "student")
    return teacher.numpy(), student.numpy()


def _train(
    settings: FeatureDependentNoiser,
    model: nn.Module,
    x: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    epochs: int,
    name: str,
) -> Tensor:
    optimizer = torch.optim.Adam(model.parameters(), settings.lr)
    weight = next(model.parameters())
    tokens = not x.is_floating_point() and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    x = x.long() if tokens else x.to(weight.dtype)
    batches = max(1, len(x) // settings.batch_size)  # even sizes: BatchNorm cannot train on a last batch of one
    model.train()
    for _ in trange(epochs, desc=name, disable=None if settings.progress else True, leave=False):
        for rows in torch.randperm(len(x)).tensor_split(batches):
            optimizer.zero_grad()
            loss(call(model, x[rows].to(weight.device)), rows).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        logits = torch.cat([call(model, part.to(weight.device)).cpu() for part in x.tensor_split(batches)])
    if not logits.isfinite().all():
        raise ValueError(f"The {name} diverged to NaN. Scale the features or lower lr.")
    return logits.double()
