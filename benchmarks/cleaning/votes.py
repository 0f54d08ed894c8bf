"""Ways to learn from CIFAR-10N's three votes on each row."""

from dataclasses import replace

import torch
from cleanlab.multiannotator import get_label_quality_multiannotator
from torch import Tensor
from torch.nn import functional as F

import labelnoise_toolkit as lt
from examples import sources

from ..datasets.task import Rows
from ..runner import Workplace
from .tasks import Table, accuracy, cross_validated, load, network, percent, probs_of, train

_EM_ITERATIONS, _PRIOR_VOTES = 30, 0.1


def measure(way: str, place: Workplace, seed: int) -> dict[str, float]:
    task = load("cifar10n", place, seed)
    assert task.truth is not None
    columns = [sources.cifar10n(place.data, f"random_label{worker}") for worker in (1, 2, 3)]
    matrix, model, criterion = torch.stack(columns, 1)[: len(task.train)], network(task, seed), None
    marks = F.one_hot(matrix, task.classes).float()
    labels = (marks.sum(1) + torch.rand(len(marks), task.classes) / 2).argmax(1)  # ties are broken at random
    if way == "dawid-skene":
        labels = dawid_skene(marks)
    elif way == "cleanlab":
        probs = cross_validated(replace(task, train=Rows(task.train.x, labels)), seed).numpy()
        found = get_label_quality_multiannotator(
            matrix.numpy(), probs, verbose=False, return_detailed_quality=False, return_annotator_stats=False
        )
        labels = torch.tensor(found["label_quality"]["consensus_label"].to_numpy(int))
    elif way == "truth":
        labels = task.truth
    elif way == "votes":
        labels, criterion = matrix, lt.SoftLabelBank(model, None, lt.Votes(matrix))
    train(model, Rows(task.train.x, labels), criterion)
    return {
        "Test accuracy": accuracy(model, task.test),
        "Test log loss": F.nll_loss(probs_of(model, task.test).log(), task.test.y).item(),
        "Labels right": percent((labels if criterion is None else criterion.soft_labels.argmax(1)) == task.truth),
    }


def dawid_skene(marks: Tensor) -> Tensor:
    """The consensus of one-hot votes, of shape (rows, annotators, classes), by EM."""
    beliefs = marks.mean(1)
    for _ in range(_EM_ITERATIONS):
        matrices = F.normalize(torch.einsum("ic,iaj->acj", beliefs, marks) + _PRIOR_VOTES, p=1, dim=2)
        beliefs = (torch.einsum("iaj,acj->ic", marks, matrices.log()) + beliefs.mean(0).log()).softmax(1)
    return beliefs.argmax(1)


TABLE = Table(("majority", "dawid-skene", "cleanlab", "votes", "truth"), measure)
