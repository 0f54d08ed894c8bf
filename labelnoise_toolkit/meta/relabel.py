"""The default method: label each batch with two heads on the model's features, refitted now and then."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arrays import UNLABELLED
from .._criterion import Batch
from .._distributed import from_first_rank, gather_rows
from .._models import to_model
from .dials import encoder_lag, set_dials, update_trust
from .encoder import SlowEncoder
from .noisy_head import NoisyHead
from .rehearsal import Rehearsal
from .table import LabelTable
from .trusted import TrustedSet
from .trusted_head import TrustedHead

_TRUSTED_ROWS = 1024  # used in one refit; larger sets take turns
_ROWS_PER_TRUSTED_ROW = 16  # training rows between refits, which bounds their share of the time
_RECENT_ROWS = 4096
_HORIZON = 40_000  # the most rows that the noisy head's sums remember
_DUTY = 0.4  # the share of batches that the heads see when there is a table
_SETTLING_ROWS = 2048  # until then they see every batch
_SHARPEN = 1.2
_YIELD = 1.5  # a given label is dropped where trusted rows cut its probability to a third


class Relabeller:
    """``loss = CE(logits, target) + pull * log(1 - <p, label>)``.

    ``label`` mixes the heads' posterior with the model's own prediction, and is averaged over a row's visits where
    there is a table. ``target`` is that label, updated by the given one. The second term is early-learning
    regularisation (Liu et al. 2020): it undoes what was memorised, which cross-entropy alone does slowly.

    When the labels look clean or merely hard, the dials return this to plain cross-entropy.
    """

    name = "default"

    def __init__(
        self,
        state: dict[str, Tensor],
        encoder: SlowEncoder,
        trusted: TrustedSet | None,
        table: LabelTable | None,
        warmup_steps: int,
    ) -> None:
        self.state, self.encoder, self.trusted, self.table = state, encoder, trusted, table
        self.noisy_head, self.trusted_head = NoisyHead(state), TrustedHead(state)
        self.rehearsal = None if trusted is None else Rehearsal(state, encoder.reader, trusted, warmup_steps)

    def metrics(self) -> dict[str, float]:
        names = {"noisy.rate": "disagreement", "trust": "trust", "trusted.accuracy": "trusted_accuracy"}
        return {name: self.state[key].item() for key, name in names.items() if key in self.state}

    def losses(self, batch: Batch, step: int) -> Tensor | None:
        state, classes = self.state, batch.logits.shape[1]
        log_probs = batch.logits.log_softmax(1)
        probs = log_probs.exp()
        # A table remembers what the heads said, so they need only see some batches. The golden ratio spreads those
        # evenly whatever the length of an epoch.
        settled = self.table is not None and "dials" in state and int(state["rows_count"][1]) > _SETTLING_ROWS
        duty = _DUTY if settled else 1
        consult = step * 0.6180339887 % 1 < duty
        with torch.no_grad():
            like = state.get("recent.x", probs)
            views = [_unit(view, like) for view in self.encoder.read(batch)] if consult else []
            rows = [probs.to(like), batch.target, batch.target if self.table is None else batch.index, *views]
            (own, given, index, *views), mine = gather_rows(rows)
            if consult:
                x = self.noisy_head.compress(views)
                usable = given.where(own[:, 0] >= 0, UNLABELLED)  # false for NaN
                if self._remember(x, usable, views[-1].shape[1], classes, step, duty):
                    self._refit(len(x), classes, step)
            if "dials" not in state:
                return None
            given = given.where(given >= 0, classes)
            column = given.clamp(max=classes - 1)[:, None]
            dials = state["dials"].index_select(0, given)
            own_share, given_share, pull, trust, belief, kept, pace = dials.split(1, 1)
            likelihood = state["noisy.likelihood"].index_select(0, given)
            labels, overruled = self._balance(own).mul_(own_share), None
            if consult:
                posterior, overruled = self._posterior(x, views, given, likelihood, trust)
                self._count_classes(posterior, own)
                labels.addcmul_(posterior, 1 - own_share, value=1 / duty)
            labels.mul_(1 - belief).scatter_add_(1, column, belief)
            if self.table is not None:
                labels, overruled = self.table.average(index, labels, overruled, pace)
            assert overruled is not None
            given_share = given_share.lerp(kept, overruled)
            target = labels.log().addcmul_(likelihood, 1 - overruled).softmax(1).mul_(1 - given_share)
            target.scatter_add_(1, column, given_share)
        agreement = torch.linalg.vecdot(probs, labels[mine].to(probs))
        losses = pull[mine, 0] * torch.log1p(-0.999 * agreement) - torch.linalg.vecdot(
            log_probs, target[mine].to(probs)
        )
        term = None if self.rehearsal is None else self.rehearsal.term(batch, len(own), step)
        return losses if term is None else losses + term

    def label(self, inputs: Any, given: Tensor | None) -> Tensor:
        state = self.state
        views, logits = self.encoder.compute(inputs)
        if "dials" not in state:
            return logits.float().softmax(1)
        views, (rows, classes) = [_unit(view, state["recent.x"]) for view in views], logits.shape
        given = torch.full((rows,), UNLABELLED) if given is None else given
        if len(given) != rows:
            raise ValueError(f"given has {len(given)} labels for {rows} rows. Pass one for each, or -100 for none.")
        given = given.where(given >= 0, classes).to(views[0].device)
        x, trust = self.noisy_head.compress(views), state["dials"][given, 3:4]
        return self._posterior(x, views, given, state["noisy.likelihood"][given], trust)[0]

    def _posterior(
        self, x: Tensor, views: list[Tensor], given: Tensor, likelihood: Tensor, trust: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The heads' class probabilities, and how far they take the given label's place in the target."""
        scores = self.noisy_head.scores(x)
        posterior = likelihood.add(scores, alpha=_SHARPEN).softmax(1)
        if "trusted.pool" not in self.state:
            return posterior, trust
        pooled = self.trusted_head.logits(views, scores, given).softmax(1)
        posterior.lerp_(pooled, trust)
        if "trusted.members" in self.state:  # the pool has weighed the given label already
            return posterior, trust
        # Rows of (x, y) cannot show what a given label is worth. It yields only where they reveal a bias towards it.
        column = given.clamp(max=scores.shape[1] - 1)[:, None]
        before, after = scores.softmax(1).gather(1, column), pooled.gather(1, column)
        return posterior, trust * (1 - (after + 0.05) / (before + 0.05)).mul_(_YIELD).clamp_(0, 1)

    def _count_classes(self, posterior: Tensor, own: Tensor) -> None:
        self.state["class_totals"].mul_(math.exp(-len(own) / 1024)).add_(torch.stack([posterior, own]).nansum(1))

    def _balance(self, own: Tensor) -> Tensor:
        """Match the heads' class shares, lest a model that has barely begun feed its own bias until classes die."""
        wanted, found = self.state["class_totals"] + 1
        own = own * (wanted / found)
        return own.div_(own.sum(1, keepdim=True))

    def _remember(self, x: Tensor, given: Tensor, late_width: int, classes: int, step: int, duty: float) -> bool:
        """Feed the noisy head, and say whether the rest is due for a refit."""
        state = self.state
        if "rows_count" not in state:
            state["rows_count"] = torch.zeros(4, dtype=torch.long)
            state["recent.x"] = x.new_zeros(_RECENT_ROWS, x.shape[1])
            state["recent.given"] = given.new_zeros(_RECENT_ROWS)
            state["class_totals"] = x.new_full((2, classes), 8)
        if x.shape[1] != state["recent.x"].shape[1]:
            raise ValueError("The model's features are not as wide as the criterion's state. Use the same model.")
        filled, seen, due, refits = state["rows_count"].tolist()
        rows = min(len(x), _RECENT_ROWS - filled)
        state["recent.x"][filled : filled + rows] = x[:rows]
        state["recent.given"][filled : filled + rows] = given[:rows]
        filled, seen = filled + rows, seen + round(len(x) / duty)
        if filled == _RECENT_ROWS or seen >= due:
            keep = math.exp(-filled / min(max(0.15 * (step + 1) * len(x), 1024), _HORIZON))
            self.noisy_head.refit(state["recent.x"][:filled], state["recent.given"][:filled], late_width, classes, keep)
            filled = 0
        refit = seen >= due and "noisy.weight" in state
        if refit:
            trusted = min(len(self.trusted or ()), _TRUSTED_ROWS)
            period = _RECENT_ROWS * max(math.ceil(_ROWS_PER_TRUSTED_ROW * trusted / _RECENT_ROWS), 1)
            due, refits = seen + min(3 * seen, period), refits + 1  # soon at first, for short runs
        state["rows_count"] = torch.tensor([filled, seen, due, refits])
        return refit

    def _refit(self, batch_size: int, classes: int, step: int) -> None:
        self.encoder.refresh(step, encoder_lag(self.state))
        if self.trusted is not None:
            labels, views = self._read_trusted(self.trusted, max(batch_size, 32), classes)
            if len(labels):
                given = None if labels.shape[1] == 1 else labels[:, 1].where(labels[:, 1] >= 0, classes)
                scores = self.noisy_head.scores(self.noisy_head.compress(views))
                self.trusted_head.refit(views, scores, labels[:, 0], given)
                update_trust(self.state)
        set_dials(self.state, classes)

    def _read_trusted(self, trusted: TrustedSet, batch_size: int, classes: int) -> tuple[Tensor, list[Tensor]]:
        """The labels and views of the next trusted rows, less any whose logits are not finite."""
        like, parts = self.state["recent.x"], []
        refits = int(self.state["rows_count"][3])
        for batch in trusted.batches(refits * _TRUSTED_ROWS, _TRUSTED_ROWS, batch_size, classes):
            views, logits = self.encoder.compute(to_model(batch.inputs, self.encoder.model))
            labels = torch.stack([batch.true] if batch.given is None else [batch.true, batch.given], 1)
            labels = labels.to(like.device).where(logits.isfinite().all(1, keepdim=True).to(like.device), UNLABELLED)
            parts.append([labels, *(_unit(view, like) for view in views)])
        # Ranks may differ in their BatchNorm statistics, so all use the first one's features.
        columns = [from_first_rank(torch.cat(column)) for column in zip(*parts)]
        labels, *views = (column[columns[0][:, 0] >= 0] for column in columns)
        return labels, views


def _unit(view: Tensor, like: Tensor) -> Tensor:
    """Feature norms grow in training, so only direction is kept, except in a view too narrow to spare its length."""
    view = view.to(like)
    if view.shape[1] < 16:
        return view.nan_to_num(0, 0, 0)
    return (view / torch.linalg.vector_norm(view, dim=1, keepdim=True)).nan_to_num_(0, 0, 0)
