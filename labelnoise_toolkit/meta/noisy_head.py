"""What the given labels alone say about a row: a smooth classifier fitted to them, and how noisy they are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .._arrays import UNLABELLED
from .._ranks import confidence_ranks

_MAX_WIDTH = 256
_EARLY_SHARE = 0.7
_SUREST = 0.25
_WIDEST = 0.7


class NoisyHead:
    """Ridge regressions of the given labels on the last two views, with a transition matrix from their anchors.

    A ridge head cannot memorise, and since it is always fitted to the given labels it cannot drift as self-training
    does. Its sums run over recent rows and fade as the features move.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state = state

    def compress(self, views: list[Tensor]) -> Tensor:
        """The head's input. A wide view is folded with fixed random signs, which roughly keeps inner products."""
        parts = []
        for number, view in enumerate(views[-2:]):
            if view.shape[1] > _MAX_WIDTH:
                key = f"noisy.signs{number}"
                if key not in self.state:
                    coins = torch.randint(2, view.shape[1:], generator=torch.Generator().manual_seed(number))
                    self.state[key] = (2 * coins - 1).to(view)
                view = F.pad(view * self.state[key], (0, -view.shape[1] % _MAX_WIDTH))
                view = view.view(len(view), -1, _MAX_WIDTH).sum(1)
            parts.append(view)
        return torch.cat(parts, 1)

    def scores(self, x: Tensor) -> Tensor:
        """Logits of the true class."""
        return (self.state["noisy.weight"] @ x.T).T.contiguous().add_(self.state["noisy.bias"])

    def refit(self, x: Tensor, given: Tensor, late_width: int, classes: int, keep: float) -> None:
        """Add these rows to the sums, of which the share ``keep`` survives, and solve again. ``x`` is overwritten."""
        state = self.state
        labelled = given != UNLABELLED
        if not labelled.all():
            x, given = x[labelled], given[labelled]
        if not len(x):
            return
        if "noisy.shift" not in state:
            state["noisy.shift"] = x.mean(0)  # sums about a rough mean keep their precision
        x = x.sub_(state["noisy.shift"])
        counts = self._fade("counts", torch.bincount(given, minlength=classes).to(x), keep)
        sums = self._fade("sums", x.new_zeros(classes, x.shape[1]).index_add_(0, given, x), keep) / counts.sum()
        mean, shares = sums.sum(0), counts / counts.sum()
        cross = sums.T - mean.outer(shares)
        smoothing = 1 + 6 * state.get("noisy.rate", 0) ** 4  # noisier labels need a stiffer fit

        def fit(name: str, columns: slice) -> tuple[Tensor, Tensor]:
            part, centre = x[:, columns], mean[columns]
            covariance = self._fade(name, part.T @ part, keep) / counts.sum() - centre.outer(centre)
            weight = torch.zeros_like(cross)
            weight[columns] = _ridge(covariance, cross[columns], shares, smoothing)
            return weight, (weight[columns].T.contiguous() @ part.T).T.contiguous() + (shares - mean @ weight)

        split = x.shape[1] - min(late_width, _MAX_WIDTH)
        weight, scores = fit("late", slice(split, None))
        if split:
            # The earlier view has memorised less. It has most of the say, unless it fits much worse.
            early_weight, early_scores = fit("early", slice(split))
            early_fit, late_fit = ((s.argmax(1) == given).to(x).mean() for s in (early_scores, scores))
            share = _EARLY_SHARE * ramp(early_fit / late_fit.clamp(min=1e-6), 0.8, 0.9)
            weight, scores = weight.lerp(early_weight, share), scores.lerp(early_scores, share)
        self._measure_noise(scores, given, keep)
        scale = _best_scale(scores, state["noisy.transition"].T[given])
        state["noisy.weight"] = (scale * weight).T.contiguous()
        state["noisy.bias"] = scale * (shares - (state["noisy.shift"] + mean) @ weight)

    def _measure_noise(self, scores: Tensor, given: Tensor, keep: float) -> None:
        state, classes = self.state, scores.shape[1]
        best, predicted = scores.max(1)
        rank = confidence_ranks(predicted, best - scores.scatter(1, predicted[:, None], -math.inf).amax(1))
        groups = torch.stack([rank < _SUREST, rank < 1]).to(scores)
        agreeing = self._fade("agreeing", groups @ (predicted == given).to(scores), keep)
        surest, overall = agreeing / self._fade("ranked", groups.sum(1), keep)
        # Noise that reaches the surest rows depends on the class, and those rows measure it best. Noise that spares
        # them lives near the boundaries: it takes more rows to see it, and a given label there says less.
        classwise = ramp((1 - surest) / (1 - overall).clamp(min=1e-6), 0.3, 0.7)
        anchors = (rank < _WIDEST + (_SUREST - _WIDEST) * classwise).to(scores)
        pairs = scores.new_zeros(classes, classes).index_put_((predicted, given), anchors, accumulate=True)
        state["noisy.transition"] = transition = _smooth(self._fade("pairs", pairs, keep))
        # One row for each given label, and a last one of zeros for unlabelled rows.
        state["noisy.likelihood"] = F.pad(transition.T.log(), (0, 0, 0, 1)) * (0.4 + 0.6 * classwise)
        state["noisy.rate"], state["noisy.classwise"] = 1 - overall, classwise

    def _fade(self, name: str, value: Tensor, keep: float) -> Tensor:
        key = f"noisy.{name}"
        self.state[key] = value.add(self.state[key], alpha=keep) if key in self.state else value
        return self.state[key]


def ramp(value: Tensor, low: float, high: float) -> Tensor:
    """0 up to ``low``, 1 from ``high``, and a straight line between."""
    return ((value - low) / (high - low)).clamp(0, 1)


def _ridge(covariance: Tensor, cross: Tensor, shares: Tensor, smoothing: Tensor | float) -> Tensor:
    """Each class's score is stretched to the spread of its indicator, so that rare and hard classes are not drowned."""
    system = covariance.clone()
    system.diagonal().add_(smoothing * covariance.trace().abs() / 128 + 1e-6)
    weight = torch.linalg.solve(system, cross)
    spread = ((covariance @ weight) * weight).sum(0).clamp(min=1e-12).sqrt()
    return weight * (shares * (1 - shares)).sqrt() / spread


def _smooth(pairs: Tensor) -> Tensor:
    """Counts as a transition matrix, drawn towards uniform noise at the overall rate where they are few."""
    classes = len(pairs)
    rate = (1 - (pairs.trace() + 1) / (pairs.sum() + 1)).clamp(1e-4, 1 - 1 / classes)
    prior = (rate / (classes - 1)).expand(classes, classes).clone()
    prior.diagonal().copy_(1 - rate)
    return F.normalize(pairs + (5 + classes / 4) * prior, p=1, dim=1)


def _best_scale(scores: Tensor, likelihood: Tensor) -> Tensor:
    """The inverse temperature at which the scores, passed through the noise, best explain the given labels."""
    rows = max(256, 2**15 // scores.shape[1])
    scores, likelihood = scores[-rows:].T.contiguous(), likelihood[-rows:].T.contiguous()
    scales = torch.logspace(math.log10(0.3), math.log10(8), 12, device=scores.device).to(scores)
    scales = scales / scores.var(0).mean().sqrt().clamp(min=1e-6)
    fit = ((scales[:, None, None] * scores).softmax(1) * likelihood).sum(1).log().sum(1)
    return (scales * fit.softmax(0)).sum()
