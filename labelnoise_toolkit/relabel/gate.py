"""How far to go from the given labels towards the posterior."""

import torch
from torch import Tensor

from .._rows import merge_repeats
from .._state import Stateful

FEW_ROWS = 100


def standard_error(deviation: Tensor, rows: Tensor | int) -> Tensor:
    """Of a mean that may open the gate: ``deviation * sqrt(rows + 100) / rows``.

    That is wider than ``deviation / sqrt(rows)`` while the rows are few, because the mean is looked at again and again.
    """
    return deviation * (rows + FEW_ROWS) ** 0.5 / rows


def few_rows_error(deviation: Tensor, rows: Tensor) -> Tensor:
    """The part of `standard_error` that the 100 adds. It is nearly all of it for 20 rows, and a third for 1,000."""
    return deviation * FEW_ROWS**0.5 / rows


class Gate(Stateful):
    """From 0, plain cross-entropy, to 1. It opens only on a measured reason to correct.

    There are two reasons: the model memorises labels, or trusted rows show that the labels have misled it. Each gives
    ``1 - exp(-measurement / scale)``, and the gate is the larger.

    It never closes again, since correcting removes the very signs that called for it.
    """

    saved = ("memorising", "trust")

    def __init__(self, boost_scale: float, gain_scale: float) -> None:
        super().__init__()
        self.boost_scale, self.gain_scale = boost_scale, gain_scale
        self.memorising, self.trust = torch.zeros((), dtype=torch.float32), torch.zeros((), dtype=torch.float32)

    @property
    def value(self) -> Tensor:
        return self.memorising.maximum(self.trust)

    def update(self, boost: Tensor, gain: Tensor | None) -> None:
        """Take in lower bounds on the boost and on the trusted rows' gain or `echo`."""
        self.memorising = self.memorising.maximum(-torch.expm1(-boost / self.boost_scale))
        if gain is not None:
            self.open_to(-torch.expm1(-gain / self.gain_scale))

    def open_to(self, trust: Tensor) -> None:
        self.trust = self.trust.fmax(trust.to(self.trust))


def echo(probs: Tensor, true: Tensor, given: Tensor, significance: float) -> Tensor:
    """A lower bound on how much likelier the model finds a row's own label than that of another row of its class.

    That is ``sum_j cov(probs[j], given[j] | true class)``. ``true`` is one-hot, and ``given`` are face values.

    It is 0 for clean labels and for class-conditional noise, however weak the model. Above that, the model has learned
    errors that depend on the input, which cross-entropy does not average away.
    """
    groups = true.argmax(1).where(given.any(1), -1)
    odd_probs, odd_labels = (values - merge_repeats(groups, values) for values in (probs, given))
    products = torch.linalg.vecdot(odd_probs, odd_labels)
    return products.mean() - significance * standard_error(products.std(correction=0), len(products))


def has_caught_up(model: Tensor, rival: Tensor, given: Tensor) -> Tensor:
    """Whether the model's scores predict a batch's labels as well as the trusted rows' do, and better than a constant.

    If not, it trails the trusted rows only because it has yet to learn what the labels say, which plain training mends.
    """
    by_model, by_rival = (given.gather(1, scores.argmax(1, keepdim=True)).sum() for scores in (model, rival))
    return (by_model >= by_rival) & (by_model > given.sum(0).max())
