"""The models inside `NoisyLabelClassifier`. Each is fitted in folds, so that every row has an unbiased opinion."""

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ._agreement import TransitionWarning
from ._arrays import UNLABELLED, is_sparse
from ._models import mlp
from ._scaling import Narrower
from .meta.bank import SoftLabelBank
from .votes import Votes

FOLDS = 3

_LEAST_STEPS = 300
_MOST_DIRECTIONS = 256


class Rows(NamedTuple):
    """Standardised features, and for each row its given class, verified class or -100, weight and fold."""

    x: Any
    given: NDArray[Any]
    true: NDArray[Any]
    weight: NDArray[Any]
    fold: NDArray[Any]
    classes: int


class Linear:
    """Logistic regression of ``labels``, with the penalty whose held-out scores tell the labels best.

    Attributes:
        held_out: Each row's probabilities from the folds that lack it.
    """

    def __init__(self, rows: Rows, labels: NDArray[Any]) -> None:
        self._classes, known = rows.classes, labels != UNLABELLED
        parts = [np.flatnonzero(known & (rows.fold != fold)) for fold in range(FOLDS)]
        models = [LogisticRegression(warm_start=True, tol=3e-4) for _ in parts]
        power = (rows.x * rows.x).sum() / len(labels) + 1e-9
        best, probs = np.inf, np.empty((len(labels), rows.classes))
        for penalty in power / (0.3 * 4.0 ** np.arange(9)):
            for fold, (model, part) in enumerate(zip(models, parts)):
                fitted = _fit(model.set_params(alpha=penalty), rows.x[part], labels[part], rows.weight[part])
                probs[rows.fold == fold] = self._predict(fitted, rows.x[rows.fold == fold])
            loss = _tempered_loss(probs[known], labels[known], rows.weight[known])
            if loss > best - 1e-4:
                break
            best, chosen, self.held_out = loss, penalty, probs.copy()
        self._model = _fit(clone(models[0]).set_params(alpha=chosen), rows.x[known], labels[known], rows.weight[known])

    def __call__(self, x: Any) -> NDArray[np.float64]:
        return self._predict(self._model, x)

    def refitted(self, rows: Rows, soft: NDArray[Any]) -> Linear:
        """A model of cleaned labels, which need less of a penalty. Each row counts for its two likeliest classes."""
        top = np.argsort(-soft, 1)[:, :2]
        mass = np.take_along_axis(soft, top, 1)
        kept = (mass > [0, 0.2]) & (np.maximum(rows.given, rows.true) != UNLABELLED)[:, None]
        part, twin = np.nonzero(kept)[0], copy.copy(self)
        model = clone(self._model).set_params(alpha=self._model.alpha / 2)
        twin._model = _fit(model, rows.x[part], top[kept], rows.weight[part] * mass[kept]) or self._model
        return twin

    def _predict(self, model: Any, x: Any) -> NDArray[np.float64]:
        """A class that it has not seen is unlikely, and not impossible."""
        probs = np.full((x.shape[0], self._classes), 1e-4)
        if model is not None and x.shape[0]:
            probs[:, model.classes_] = model.predict_proba(x)
        return probs / probs.sum(1, keepdims=True)


def _fit(model: Any, x: Any, labels: NDArray[Any], weight: NDArray[Any]) -> Any:
    if len(np.unique(labels)) < 2:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping early is one more penalty
        warnings.filterwarnings("ignore", "The number of unique classes")
        return model.fit(x, labels, weight)


def _tempered_loss(probs: NDArray[Any], labels: NDArray[Any], weight: NDArray[Any]) -> float:
    """Log loss at the best temperature, since a strong penalty that only flattens the scores does no harm."""
    logs, own = np.log(probs[:20_000].clip(1e-12)), (np.arange(len(labels[:20_000])), labels[:20_000])

    def loss(log_sharpness: float) -> float:
        return -np.average(log_softmax(np.exp(log_sharpness) * logs, 1)[own], weights=weight[:20_000])

    return minimize_scalar(loss, bounds=(-2, 4), options={"xatol": 0.02}).fun


class Recipe(NamedTuple):
    hidden: Sequence[int]
    epochs: int
    batch_size: int
    lr: float

    def length(self, rows: int) -> tuple[int, int]:
        """The number of epochs, and of batches in one."""
        batches = math.ceil(rows / self.batch_size)
        return max(self.epochs, math.ceil(_LEAST_STEPS / batches)), batches


class Networks:
    """An MLP for each fold, trained with `SoftLabelBank`. They see a sparse matrix along its main directions.

    Attributes:
        held_out: Each row's probabilities from the network that never saw it.
    """

    def __init__(self, rows: Rows, recipe: Recipe, folds: Iterable[int]) -> None:
        self._inputs = _Inputs(rows.x)
        x, self._models = self._inputs(rows.x), []
        self.held_out = np.empty((len(x), rows.classes))
        for fold in folds:
            inside = rows.fold == fold
            with warnings.catch_warnings():  # the classifier has compared the numberings, with better evidence
                warnings.simplefilter("ignore", TransitionWarning)
                self._models.append(_train(x, rows, ~inside, recipe))
            self.held_out[inside] = _probabilities(self._models[-1], x[inside])

    def __call__(self, x: Any) -> NDArray[np.float64]:
        inputs = self._inputs(x)
        return np.mean([_probabilities(model, inputs) for model in self._models], 0)


class _Inputs:
    """Turns standardised features into a network's inputs."""

    def __init__(self, x: Any) -> None:
        self._narrower = Narrower(x, _MOST_DIRECTIONS) if is_sparse(x) else np.asarray
        points = self._narrower(x)
        self._mean, self._scale = points.mean(0), np.sqrt(points.var(0).mean()) + 1e-9

    def __call__(self, x: Any) -> Tensor:
        return torch.as_tensor((self._narrower(x) - self._mean) / self._scale)


def consensus(x: Any, votes: Votes, recipe: Recipe) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
    """Each row's likeliest class, or -100 if it has no vote, and the report on the annotators."""
    inputs, majority = _Inputs(x)(x).float(), torch.tensor(votes.majority)
    model = mlp(inputs.shape[1], recipe.hidden, max(int(votes.label.max()) + 1, 2)).float()
    criterion = SoftLabelBank(model, None, votes, reduction="none")
    _descend(model, criterion, inputs, majority, torch.ones(len(majority)), recipe)
    return criterion.soft_labels.argmax(1).where(majority != UNLABELLED, majority).numpy(), criterion.annotators()


@torch.no_grad()
def _probabilities(model: nn.Module, x: Tensor) -> NDArray[np.float64]:
    return torch.cat([model(part.double()).softmax(1) for part in x.split(8192)]).numpy()


def _train(x: Tensor, rows: Rows, chosen: NDArray[np.bool_], recipe: Recipe) -> nn.Module:
    given, true, weight = (torch.tensor(column) for column in (rows.given, rows.true, rows.weight))
    verified = torch.tensor(chosen) & (true != UNLABELLED)
    noisy = torch.tensor(chosen) & ~verified
    if 2 * verified.sum() > (given[noisy] != UNLABELLED).sum() + verified.sum():  # most of the labels are verified
        given, verified, noisy = true.where(verified, given), torch.zeros_like(verified), torch.tensor(chosen)
    columns = [x[verified].float(), true[verified], given[verified]]
    trusted = TensorDataset(*columns[: 2 + bool((columns[2] != UNLABELLED).all())]) if verified.any() else None
    x, given, weight = x[noisy].float(), given[noisy], (weight[noisy] / weight[noisy].mean()).float()
    model = mlp(x.shape[1], recipe.hidden, rows.classes).float()
    warmup_steps = math.prod(recipe.length(len(x))) // 5
    criterion = SoftLabelBank(model, trusted, given, warmup_steps=warmup_steps, reduction="none")
    _descend(model, criterion, x, given, weight, recipe)
    return model.double().eval()  # so that a row's prediction does not depend on its batch


@torch.enable_grad()
def _descend(model: nn.Module, criterion: nn.Module, x: Tensor, given: Tensor, weight: Tensor, recipe: Recipe) -> None:
    epochs, batches = recipe.length(len(x))
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for index in torch.randperm(len(x)).tensor_split(batches):
            inputs = x.index_select(0, index)
            optimizer.zero_grad()
            (criterion(model(inputs), given[index], inputs=inputs, index=index) * weight[index]).mean().backward()
            optimizer.step()
            schedule.step()
