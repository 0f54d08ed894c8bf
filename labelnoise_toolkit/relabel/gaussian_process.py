"""What the trusted rows say about a row."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._state import Stateful, is_set, unset
from .config import RelabelConfig

_TO_LOGITS = 5.0  # brings a regression on one-hot labels to the scale of logits, where one prior suits all weights
_NARROW = 16  # features


class Prediction(NamedTuple):
    """Class scores of shape (rows, classes), from all trusted rows and from those that were given the same label."""

    shared: Tensor
    local: Tensor


class GaussianProcess(Stateful):
    """Regresses the trusted rows' one-hot classes, less their mean, on the teacher's features. The kernel is

    ``k = linear_kernel * <u, u'> + near + local_kernel * near * [same given label]``, with
    ``near = exp(-|v - v'|^2 / 2)``.

    ``v`` is the last layer's features and ``u`` the earlier layers', or the last again if there are none. Each layer is
    centred and has a total variance of 1. The third term learns that "near here, label j really means c", which is
    what feature-dependent noise needs and no transition matrix can say.
    """

    saved = ("means", "scales", "points", "slopes", "duals", "given")

    def __init__(self, config: RelabelConfig) -> None:
        super().__init__()
        self.config = config
        self.means, self.scales = unset(), unset()  # of all layers' features, side by side
        self.points, self.slopes, self.duals, self.given = unset(), unset(), unset(), unset()

    def fit(self, features: list[Tensor], true: Tensor, given: Tensor | None) -> Prediction:
        """Fit to one-hot rows ``true``, and predict each as if it had been left out. ``given`` are face values."""
        layers = [direction(layer.to(true)) for layer in features]
        self.means = torch.cat([layer.mean(0) for layer in layers])
        spreads = [layer.var(0, correction=0).sum().clamp(min=1e-6).sqrt().expand(layer.shape[1]) for layer in layers]
        self.scales = 1 / torch.cat(spreads)
        early, self.points = self._standardise(features)
        self.given = unset() if given is None else given
        kernel = self._near(self.points)
        local = self._local(kernel, given)
        kernel.addmm_(early, early.T).diagonal().add_(self.config.kernel_noise)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(kernel if local is None else kernel.add_(local)).L)
        residuals = _TO_LOGITS * (true - true.mean(0))
        duals = inverse @ residuals
        self.duals, self.slopes = duals.T.contiguous(), duals.T @ early

        errors = duals / inverse.diagonal()[:, None]  # of leave-one-out predictions
        if local is None:
            return Prediction(residuals - errors, torch.zeros_like(errors))
        from_local = local @ duals - torch.linalg.vecdot(local, inverse)[:, None] * errors
        return Prediction(residuals - errors - from_local, from_local)

    def predict(self, features: list[Tensor], given: Tensor) -> Prediction:
        early, last = self._standardise(features)
        near = self._near(last)
        # Classes come first here: a product with few output columns is several times slower on a CPU.
        shared = (self.duals @ near).addmm_(self.slopes, early.T).T
        local = self._local(near, given.to(near))
        return Prediction(shared, torch.zeros_like(shared) if local is None else (self.duals @ local).T)

    def _standardise(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The inputs of the linear kernel, with its weight folded in, and of the Gaussian one."""
        joined = torch.cat([direction(layer.to(self.means)) for layer in features], 1)
        if joined.shape[1] != len(self.means):
            raise ValueError("The model's features are not as wide as the criterion's state. Use the same model.")
        joined, width = joined.sub_(self.means).mul_(self.scales), features[-1].shape[1]
        early = joined[:, :-width] if len(features) > 1 else joined
        return early * (self.config.linear_kernel / max(len(features) - 1, 1)) ** 0.5, joined[:, -width:].contiguous()

    def _near(self, last: Tensor) -> Tensor:
        """Of shape (trusted rows, rows)."""
        exponent = torch.addmm(last.square().sum(1), self.points, last.T, beta=-0.5)
        return exponent.sub_(self.points.square().sum(1, keepdim=True), alpha=0.5).clamp_(max=0).exp_()

    def _local(self, near: Tensor, given: Tensor | None) -> Tensor | None:
        if given is None or not is_set(self.given):
            return None
        return (self.given @ (self.config.local_kernel * given).T).mul_(near)


def direction(layer: Tensor) -> Tensor:
    """Feature norms grow in training, so only direction is kept, except in a layer too narrow to spare its length."""
    return (layer if layer.shape[1] < _NARROW else F.normalize(layer)).nan_to_num(0, 0, 0)
