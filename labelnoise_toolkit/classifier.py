"""The toolkit as a scikit-learn classifier, for arrays and embeddings."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.utils.data import TensorDataset
from tqdm.auto import trange

from ._arrays import as_labels, check_count, check_positive
from ._models import mlp, private_rng
from .audit import suspects_table
from .meta.bank import SoftLabelBank
from .transition.matrix import normalise_counts

_LEAST_STEPS = 300


class NoisyLabelClassifier(ClassifierMixin, BaseEstimator):
    """A small MLP on standardised features, trained with `SoftLabelBank`.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        epochs: Passes over the data; the first fifth are warm-up. Small data gets more, to reach 300 steps.
        batch_size: Rows in a step.
        lr: AdamW's starting learning rate, which falls to 0 on a cosine.
        random_state: A seed or a numpy ``RandomState``.
        progress: Show a progress bar on a terminal.

    Attributes:
        classes_: The sorted labels.
        soft_labels_: The learned class probabilities of the training rows.
        transition_: The matrix that the soft labels imply: entry ``[i, j]`` is P(given label j | true class i).
        suspects_: The training rows, most suspect first.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (256, 128),
        *,
        epochs: int = 10,
        batch_size: int = 256,
        lr: float = 2e-3,
        random_state: Any = None,
        progress: bool = True,
    ) -> None:
        self.hidden_layer_sizes, self.epochs, self.batch_size = hidden_layer_sizes, epochs, batch_size
        self.lr, self.random_state, self.progress = lr, random_state, progress

    def fit(self, X: Any, y: Any, trusted: Any = None) -> "NoisyLabelClassifier":
        """Train on noisy labels.

        Args:
            X: Features, one row a label.
            y: The given labels, numbers or strings.
            trusted: The verified label of each row, and None or NaN where there is none. Being one entry a row, it
                passes through ``Pipeline`` and ``GridSearchCV``.
        """
        check_count(self.epochs, "epochs", 1)
        check_count(self.batch_size, "batch_size", 1)
        check_positive(self.lr, "lr")
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        verified, truth = _verified(trusted, y)
        classes = np.unique(np.concatenate([y, truth]))
        if len(classes) < 2:
            raise ValueError("y holds 1 class. A classifier needs two or more.")
        self.classes_, self._mean, scale = classes, X.mean(0), X.std(0)
        # The floor keeps a nearly constant column, such as an image's corner, from being blown up.
        self._scale = np.maximum(scale, 0.1 * np.median(scale)) + (scale == 0)
        x, given = self._standardise(X).float(), torch.tensor(np.searchsorted(classes, y))
        true, held_out = torch.tensor(np.searchsorted(classes, truth)), torch.tensor(verified)
        with private_rng(check_random_state(self.random_state).randint(2**31 - 1)):
            soft = self._train(x, given, true, held_out)
        self.soft_labels_ = soft.numpy()
        joint = soft.new_zeros(len(classes), len(classes)).index_add_(0, given, soft)
        self.transition_ = normalise_counts(joint.T.numpy())
        rows, codes, probs = np.arange(len(y)), given.numpy(), self.soft_labels_
        self.suspects_ = suspects_table(rows, codes, probs.argmax(1), probs[rows, codes], classes)
        return self

    @torch.enable_grad()
    def _train(self, x: Tensor, given: Tensor, true: Tensor, verified: Tensor) -> Tensor:
        classes = len(self.classes_)
        soft = torch.zeros(len(x), classes, dtype=torch.float64)
        trusted = TensorDataset(x[verified], true, given[verified]) if len(true) else None
        x, given = x[~verified], given[~verified]
        batches = math.ceil(len(x) / self.batch_size)
        epochs = max(self.epochs, math.ceil(_LEAST_STEPS / batches))
        model = mlp(x.shape[1], self.hidden_layer_sizes, classes).float()
        criterion = SoftLabelBank(model, trusted, given, warmup_steps=epochs * batches // 5)
        optimizer = torch.optim.AdamW(model.parameters(), self.lr, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
        for _ in trange(epochs, desc="training", disable=None if self.progress else True, leave=False):
            for index in torch.randperm(len(x)).tensor_split(batches):
                inputs = x.index_select(0, index)
                optimizer.zero_grad()
                criterion(model(inputs), given[index], inputs=inputs, index=index).backward()
                optimizer.step()
                schedule.step()
        self._model = model.double().eval()  # so that a row's prediction does not depend on its batch
        soft[~verified], soft[verified] = criterion.soft_labels.double(), torch.eye(classes).double()[true]
        return soft

    def _standardise(self, X: NDArray[Any]) -> Tensor:
        return torch.tensor((X - self._mean) / self._scale)

    @torch.no_grad()
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each true class, in the order of ``classes_``."""
        check_is_fitted(self)
        x = self._standardise(validate_data(self, X, reset=False, dtype=[np.float64, np.float32]))
        return torch.cat([self._model(part.double()).softmax(1) for part in x.split(8192)]).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest true class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _verified(trusted: Any, y: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Which rows are verified, and their true labels."""
    entries = np.full(len(y), None) if trusted is None else np.asarray(trusted, dtype=object)
    if entries.shape != y.shape:
        raise ValueError(f"trusted must have one entry for each of the {len(y)} rows, with None where unverified.")
    verified = np.array([isinstance(entry, str | Real | np.bool_) and entry == entry for entry in entries], dtype=bool)
    if not verified.any():
        return verified, y[:0]
    truth = as_labels(entries[verified], "trusted")
    if (truth.dtype.kind == "U") != isinstance(y[0], str) or (truth.dtype == bool) != (y.dtype == bool):
        raise TypeError("trusted must hold verified labels of the same type as y, not a mask or other codes.")
    if verified.all():
        raise ValueError("Every row is marked trusted, so no noise is left to learn. Put None where unverified.")
    return verified, truth if truth.dtype.kind == "U" else truth.astype(y.dtype)
