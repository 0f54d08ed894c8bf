"""The noise model of several annotators."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import UNLABELLED, to_numpy
from .._rows import merge_repeats
from .._state import State, is_set, unset
from ..votes import Votes
from .anchors import Rows
from .noise import MOST_CLASSES, ClassNoise

_PRIOR_VOTES = 5.0  # what a prior counts for, in an annotator's accuracy and in each row of their matrix
_MOST_ENTRIES = 2**27  # annotators times classes squared
_RECOUNTS_PER_PASS = 4  # each reads every vote


class VoteNoise(ClassNoise):
    """``P(votes | class c) = prod_a M[a, c, vote of a]``: Dawid and Skene's model, with the network as the prior.

    A unit's label is its row number here, and its face value is the *consensus*: the posterior from the votes and
    the class shares alone. ``T`` is the majority's.

    A refit sets each recent row's *belief* to its posterior, and counts the matrices ``M`` on the beliefs of all rows.
    An annotator with few votes is drawn towards one who has their accuracy and everyone's confusions.
    """

    suffix = ", votes"
    saved = (*ClassNoise.saved, "votes", "majority", "consensus", "beliefs", "likelihoods", "accuracy", "uncounted")

    def __init__(self, anchor_share: float, votes: Votes) -> None:
        super().__init__(anchor_share)
        self.names, self.majority = votes.names, torch.tensor(votes.majority)
        self.votes = torch.stack([torch.tensor(column) for column in (votes.row, votes.annotator, votes.label)])
        self.consensus, self.beliefs, self.likelihoods = unset(), unset(), unset()  # with a last row of zeros
        self.accuracy, self.uncounted = unset(), 0

    def check_classes(self, classes: int) -> None:
        if (top := int(self.votes[2].max())) >= classes:
            raise ValueError(f"A vote is for class {top}, but the logits have {classes}. Number the classes from 0.")
        if classes > MOST_CLASSES or len(self.names) * classes**2 > _MOST_ENTRIES:
            raise ValueError(
                f"{len(self.names):,} annotators of {classes:,} classes are too many: annotators * classes**2 may be "
                f"{_MOST_ENTRIES:,}, with {MOST_CLASSES:,} classes at most. Pass votes.majority as the labels."
            )

    def check_saved(self, state: State) -> None:
        if not torch.equal(state["votes"].cpu(), self.votes.cpu()):
            raise ValueError("The state was learned on other votes. Build the criterion from the same ones.")

    def labels_of(self, index: Tensor, labels: Tensor) -> Tensor:
        return index.where(labels != UNLABELLED, UNLABELLED)

    def face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        return self._look_up(self.consensus if is_set(self.consensus) else self._vote_shares(like), labels, like)

    def log_likelihood(self, labels: Tensor, like: Tensor) -> Tensor:
        return self._look_up(self.likelihoods, labels, like) if is_set(self.likelihoods) else torch.zeros_like(like)

    def report(self) -> dict[str, NDArray[Any]]:
        cast = self.votes[1].bincount(minlength=len(self.names))
        return {"annotator": self.names, "votes": to_numpy(cast), "accuracy": to_numpy(self.accuracy).copy()}

    def start(self, like: Tensor) -> None:
        if not is_set(self.beliefs):
            self.beliefs = self._vote_shares(like)
            self._recount()

    def _read(self, scores: Tensor, labels: Tensor) -> Rows:
        places = labels.where(labels >= 0, len(self.majority))
        beliefs = (scores + self.log_likelihood(labels, scores)).softmax(1) * (labels >= 0)[:, None]
        self.beliefs.index_copy_(0, places, merge_repeats(places, beliefs).to(self.beliefs))
        self.uncounted += len(labels)
        if self.uncounted * _RECOUNTS_PER_PASS >= len(self.majority):
            self._recount()
        rows = super()._read(scores, self.majority[labels.clamp(min=0)].where(labels >= 0, UNLABELLED))
        self.label_shares = self.class_shares = self._believed_shares().to(scores)  # a majority's are biased
        return rows

    def _believed_shares(self) -> Tensor:
        totals = self.beliefs.sum(0) + 1
        return totals / totals.sum()

    def _recount(self) -> None:
        (row, annotator, label), classes = self.votes, self.beliefs.shape[1]
        cells, eye = annotator * classes + label, torch.eye(classes).to(self.beliefs)
        counts = self.beliefs.new_zeros(len(self.names) * classes, classes).index_add_(0, cells, self.beliefs[row])
        counts = counts.view(-1, classes, classes).mT  # annotator, class, vote
        right, cast = counts.diagonal(dim1=1, dim2=2).sum(1), counts.sum((1, 2))
        self.accuracy = (right + _PRIOR_VOTES * (right.sum() + 1) / (cast.sum() + 2)) / (cast + _PRIOR_VOTES)
        confusions, accuracy = (counts.sum(0) + 1) * (1 - eye), self.accuracy[:, None, None]
        counts = counts + _PRIOR_VOTES * (accuracy * eye + (1 - accuracy) * confusions / confusions.sum(1, True))
        log_matrices = (counts / counts.sum(2, keepdim=True)).log().mT.flatten(0, 1)
        self.likelihoods = torch.zeros_like(self.beliefs).index_add_(0, row, log_matrices[cells])
        consensus = (self.likelihoods + self._believed_shares().log()).softmax(1)
        self.consensus, self.uncounted = consensus * self.beliefs.any(1, keepdim=True), 0

    def _vote_shares(self, like: Tensor) -> Tensor:
        (row, _, label), counts = self.votes.to(like.device), like.new_zeros(len(self.majority) + 1, like.shape[1])
        counts.index_put_((row, label), like.new_ones(()), accumulate=True)
        return counts / counts.sum(1, keepdim=True).clamp(min=1)

    def _look_up(self, table: Tensor, labels: Tensor, like: Tensor) -> Tensor:
        return table.index_select(0, labels.where(labels >= 0, len(self.majority)).to(table.device)).to(like)
