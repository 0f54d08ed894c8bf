"""The toolkit as a scikit-learn classifier, for arrays and embeddings."""

import math
from collections.abc import Sequence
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

from ._agreement import renumbered, warn
from ._alignment import read_trusted
from ._arrays import UNLABELLED, as_labels, check_count, check_positive, encode, is_sparse
from ._models import mlp, private_rng
from ._scaling import Narrower, Standardiser
from .audit import suspects_table
from .meta.bank import SoftLabelBank
from .transition.matrix import normalise_counts

_LEAST_STEPS = 300
_FLOATS = [np.float64, np.float32]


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
        labels, anchor = y, X  # X and y are matched by position, as throughout scikit-learn
        X, y = validate_data(self, X, None if y is None else _names(y), accept_sparse="csr", dtype=_FLOATS)
        check_classification_targets(y)
        array = as_labels(y)
        rows, truth = read_trusted(trusted, labels, anchor)
        codes, classes = encode(np.concatenate([array, truth]))
        codes, true = codes[: len(y)], codes[len(y) :]
        if len(classes) < 2:
            raise ValueError("y holds 1 class. A classifier needs two or more.")
        if len(rows) == len(y):
            raise ValueError("Every row is marked trusted, so no noise is left to learn. Put None where unverified.")
        warn(renumbered(true, codes[rows], classes))
        self.classes_, self._standardiser = classes.astype(np.result_type(classes, y)), Standardiser(X)
        self._narrower = Narrower(self._standardiser(X), 256) if is_sparse(X) else None
        x, given = self._standardise(X).float(), torch.tensor(codes)
        verified = torch.tensor(np.isin(np.arange(len(y)), rows))
        with private_rng(check_random_state(self.random_state).randint(2**31 - 1)):
            self.soft_labels_ = probs = self._train(x, given, torch.tensor(true), verified).numpy()
        rows = np.flatnonzero(codes != UNLABELLED)
        joint = np.zeros((len(classes), len(classes)))
        np.add.at(joint, codes[rows], probs[rows])
        self.transition_ = normalise_counts(joint.T)
        self.suspects_ = suspects_table(rows, codes[rows], probs.argmax(1)[rows], probs[rows, codes[rows]], classes)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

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

    def _standardise(self, X: Any) -> Tensor:
        x = self._standardiser(X)
        return torch.tensor(x if self._narrower is None else self._narrower(x))

    @torch.no_grad()
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each true class, in the order of ``classes_``."""
        check_is_fitted(self)
        x = self._standardise(validate_data(self, X, reset=False, accept_sparse="csr", dtype=_FLOATS))
        return torch.cat([self._model(part.double()).softmax(1) for part in x.split(8192)]).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest true class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _names(y: Any) -> Any:
    """scikit-learn cannot sort names that have -100 among them."""
    array = np.asarray(y)
    return as_labels(y).astype(object) if array.dtype == object and any(isinstance(v, str) for v in array.flat) else y
