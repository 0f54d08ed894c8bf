"""Add up sources of evidence, with weights that are fitted to rows that the model has not memorised."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._state import Stateful, is_set, unset
from .gate import standard_error
from .gaussian_process import Prediction

_PRIOR_PRECISION = 3.0
_LEAST_MODEL_WEIGHT = 0.05  # the class offsets act through it
_LEAST_SHARE = 0.5
_FIT_ITERATIONS, _BALANCE_ITERATIONS = 4, 8
_FIT_ENTRIES = 2**17  # rows times classes: a few weights need few rows


class Weights(NamedTuple):
    model: Tensor
    shared: Tensor
    local: Tensor
    label: Tensor


class Calibration(NamedTuple):
    """Trusted rows that were never trained on: one-hot classes, and what each source says of them."""

    true: Tensor
    model: Tensor
    left_out: Prediction
    log_likelihood: Tensor | None


class Verdict(NamedTuple):
    """What trusted rows showed.

    Attributes:
        gain: A lower bound on the log loss that the pool saves on them.
        shared_gain: The part of that which the shared evidence saves, and class offsets do not.
        accuracy: The pool's.
        sharpness: The model's weight when it is the only source.
    """

    gain: Tensor
    shared_gain: Tensor
    accuracy: Tensor
    sharpness: Tensor


class Pool(Stateful):
    """``log posterior = w.model * (model + offsets) + w.shared * shared + w.local * local + w.label * log likelihood``.

    The weights maximise the likelihood of labels, under a Gaussian prior around Bayes' rule, which is (1, 0, 0, 1).
    """

    saved = ("weights", "offsets")

    def __init__(self) -> None:
        super().__init__()
        self.weights, self.offsets = _bayes_rule(torch.empty(0, dtype=torch.float32)), unset()

    @property
    def named_weights(self) -> Weights:
        return Weights(*self.weights.unbind())

    def weigh_trusted(self, prediction: Prediction) -> Tensor:
        weights = self.named_weights
        return (weights.shared * prediction.shared).addcmul_(prediction.local, weights.local)

    def shifted(self, model: Tensor) -> Tensor:
        return model + self.offsets if is_set(self.offsets) else model

    def logits(self, model: Tensor, trusted: Tensor | None, log_likelihood: Tensor) -> Tensor:
        weights = self.named_weights
        pooled = (weights.model * self.shifted(model)).addcmul_(log_likelihood, weights.label)
        return pooled if trusted is None else pooled.add_(trusted)

    def fit_to_given(self, model: Tensor, log_likelihood: Tensor, held_out: Tensor) -> None:
        """Find the model's weight at which it best explains the given labels, once it has passed through the noise.

        A trained row repeats its own target, and so asks for ever sharper ones. Held-out rows do not, but under heavy
        noise they are too few. So the fit to all rows is the prior of a fit to those.
        """
        sources = [self.shifted(model)]
        rough = fit_weights(sources, log_likelihood, model.new_ones(1), self.weights[:1].to(model))
        weight = fit_weights(sources, log_likelihood * held_out[:, None], rough, rough)
        self._set(torch.cat([weight, self.weights[1:]]))

    def sharpen(self, model: Tensor, log_likelihood: Tensor, given: Tensor, least: float, heavy: float) -> None:
        """Raise the model's weight to ``least * min(share of the given labels that look wrong / heavy, 1)``, if lower.

        A model that memorises is overconfident on held-out rows, which then ask for a low weight. But it learns its own
        targets back, so each visit would flatten its opinion of a row and count the label once more, until only the
        label was left. With clean labels that is right, and a high weight would overrule the hard rows' labels.
        """
        right = (self.logits(model, None, log_likelihood).softmax(1) * given).sum()
        wrong_share = (given.sum() - right) / given.sum().clamp(min=1)
        floor = least * (wrong_share / heavy).clamp(max=1)
        self._set(torch.cat([self.weights[:1].maximum(floor), self.weights[1:]]))

    def fit_to_trusted(self, rows: Calibration, label_shares: Tensor, significance: float) -> Verdict:
        """Find all weights from trusted rows, and measure the log loss that those rows save.

        The saving is the larger of two, without and with the given label: by the pool, over the model as it stands.
        """
        log_true, shares = rows.true.log(), smoothed_shares(rows.true)
        # Trusted rows may have their own class shares, which must not count for or against anything.
        moved, skew = rows.model + balancing_offsets(rows.model, shares), (shares / label_shares).log()

        def log_probs(sources: list[Tensor], prior: Tensor, offset: Tensor | float = 0) -> tuple[Tensor, Tensor]:
            weights = fit_weights(sources, log_true, prior, offset=offset).clamp(min=0)
            return (torch.stack(sources, 2) @ weights + offset).log_softmax(1), weights

        prior = _bayes_rule(rows.model)
        pooled, weights = log_probs([moved, rows.left_out.shared], prior[:2])
        alone, sharpness = log_probs([rows.model], prior[:1], skew)
        changes = [pooled - log_probs([moved], prior[:1])[0], pooled - alone]
        weights = torch.cat([weights, prior[2:]])
        if rows.log_likelihood is not None:
            pooled, weights = log_probs([moved, *rows.left_out, rows.log_likelihood], prior)
            changes.append(pooled - log_probs([rows.model, rows.log_likelihood], prior[::3], skew)[0])
        self._set(weights)
        saved = torch.linalg.vecdot(torch.stack(changes), rows.true)
        worth = len(rows.true) / (label_shares.square() / shares).sum()  # skewed rows say less about the training set
        gains = saved.mean(1) - significance * standard_error(saved.std(1, correction=0), worth)
        accuracy = (pooled.argmax(1) == rows.true.argmax(1)).to(pooled).mean()
        flattery = (len(shares) - 1) / len(rows.true)  # Akaike's penalty for the offsets fitted to these rows
        return Verdict(gains[1:].max() - flattery, gains[0], accuracy, sharpness[0].clamp(min=_LEAST_MODEL_WEIGHT))

    def likelier_shares(
        self, model: Tensor, rows: Calibration, first: Tensor, second: Tensor, margin: Tensor
    ) -> Tensor:
        """Of two guesses at the true class shares behind ``model``'s scores, the first, unless the second
        explains them better by ``margin`` nats a row.

        Calibrated on trusted rows and divided by their shares, the scores are ``P(x | class)`` up to a factor.
        """
        weight, shares = self.named_weights.model, smoothed_shares(rows.true)
        densities = (weight * model + balancing_offsets(weight * rows.model, shares)).softmax(1) / shares
        return first.where(((densities @ second) / (densities @ first)).log().mean() < margin, second)

    def weigh_labels(self, weight: Tensor) -> None:
        """Set the given label's weight, which trusted rows of ``(x, y)`` cannot fit."""
        self.weights[3:].copy_(weight)

    def balance(self, model: Tensor, shares: Tensor) -> None:
        """Set the offsets so that the model's class shares on these rows are ``shares`` (distribution alignment)."""
        weight = self.named_weights.model
        change = balancing_offsets(weight * self.shifted(model), shares) / weight
        self.offsets = self.shifted(change - change.mean())

    def keep_alive(self, model: Tensor, label_shares: Tensor, class_weights: Tensor | None = None) -> None:
        """Offset only those classes whose share of the model's opinion is under half their share of the labels.

        Noise shifts the labels' shares, so holding the model at them would teach it the noise. The loss's
        ``class_weights`` multiply the model's probabilities, and are divided out, or the targets would compound them.
        """
        fair = model if class_weights is None else model - class_weights.log().nan_to_num(neginf=0)
        shares = smoothed_shares((self.named_weights.model * fair).softmax(1)).maximum(_LEAST_SHARE * label_shares)
        self.balance(model, shares / shares.sum())

    def _set(self, weights: Tensor) -> None:
        """Evidence never counts against itself: a negative weight is an artefact of leaving one row out."""
        self.weights = weights.clamp(min=0).to(self.weights).where(weights.isfinite().all(), self.weights)
        self.weights[:1].clamp_(min=_LEAST_MODEL_WEIGHT)


def smoothed_shares(probs: Tensor) -> Tensor:
    """Each class's share of some rows, counting one more row of each."""
    return (probs.sum(0) + 1) / (len(probs) + probs.shape[1])


def _bayes_rule(like: Tensor) -> Tensor:
    weights = like.new_ones(4)
    weights[1:3].zero_()
    return weights


def fit_weights(
    sources: list[Tensor],
    log_likelihood: Tensor,
    prior: Tensor,
    start: Tensor | None = None,
    offset: Tensor | float = 0,
) -> Tensor:
    """Maximise ``sum_rows log <softmax(sum_k w[k] sources[k] + offset), likelihood> - 3/2 |w - prior|^2``.

    Each iteration is a Newton step, with the outer products of the rows' gradients for curvature, and a line search.
    """
    rows = max(256, _FIT_ENTRIES // log_likelihood.shape[1])
    stack = torch.stack([source[:rows].T for source in sources])  # classes before rows, where softmax is quicker
    log_likelihood = log_likelihood[:rows].T.contiguous()
    offset = offset[:, None] if isinstance(offset, Tensor) else offset
    precision = _PRIOR_PRECISION * torch.eye(len(prior), dtype=prior.dtype, device=prior.device)
    lengths = 4.0 ** -torch.arange(-0.5, 3, dtype=prior.dtype, device=prior.device)[:, None]  # from 2 to 1/32
    weights = prior / 2 if start is None else start  # the prior itself can be saturated, where the steps stall
    for _ in range(_FIT_ITERATIONS):
        logits = torch.tensordot(weights, stack, 1) + offset
        slopes = (stack * ((logits + log_likelihood).softmax(0) - logits.softmax(0))).sum(1)
        step = torch.linalg.solve_ex(slopes @ slopes.T + precision, slopes.sum(1) - precision @ (weights - prior))[0]
        tried = weights + lengths * step
        fits = ((torch.tensordot(tried, stack, 1) + offset).log_softmax(1) + log_likelihood).logsumexp(1).sum(1)
        best = (fits - _PRIOR_PRECISION / 2 * (tried - prior).square().sum(1)).argmax(0, keepdim=True)
        weights = tried.index_select(0, best)[0]
    return weights


def balancing_offsets(logits: Tensor, shares: Tensor) -> Tensor:
    """Offsets ``b`` that bring ``mean softmax(logits + b)`` towards ``shares``, by Sinkhorn's iteration.

    Every class counts one row more on both sides, so that one which is absent from a small sample is not erased.
    """
    columns, offsets = logits.T.contiguous(), torch.zeros_like(shares)
    wanted = shares * (len(logits) + len(shares))
    for _ in range(_BALANCE_ITERATIONS):
        offsets += (wanted / (columns + offsets[:, None]).softmax(0).sum(1).add_(1)).log_()
    return offsets
