"""How well wrong labels are counted and ranked, and what checking them gains."""

from typing import Any

import numpy as np
from cleanlab.count import num_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score

import labelnoise_toolkit as lt

from ..datasets.task import Task
from ..runner import Workplace
from .tasks import NOISY, Table, accuracy, cross_validated, epochs_of, load, network, percent, probs_of, train

_VERIFIED = 300
_ROUNDS = 5, 8, 11, 14  # the epochs after which suspects are checked


def from_probabilities(name: str, place: Workplace, seed: int) -> dict[str, float]:
    task = load(name, place, seed)
    assert task.truth is not None
    probs, given = cross_validated(task, seed).numpy(), task.train.y.numpy()
    checked = np.random.default_rng(seed).choice(len(given), _VERIFIED, replace=False)
    suspects = lt.rank_suspects(probs, given)
    helped = lt.rank_suspects(probs, given, trusted={row: task.truth[row] for row in checked})
    return {
        "True rate": percent(task.train.y != task.truth),
        "Rate: ours": percent(suspects.confidence),
        "Rate: cleanlab": 100 * num_label_issues(given, probs) / len(given),
        f"Rate: ours, {_VERIFIED} verified": percent(helped.confidence),
        "Precision: ours": _precision(task, _by_row(suspects)),
        "Precision: cleanlab": _precision(task, -get_label_quality_scores(given, probs)),
    }


def from_training(name: str, place: Workplace, seed: int) -> dict[str, float]:
    task, rates, precisions = load(name, place, seed), {}, {}
    for title, trusted in {"none trusted": None, "trusted rows": task.trusted.dataset()}.items():
        model = network(task, seed)
        criterion = lt.SoftLabelBank(model, trusted, task.train.y)
        train(model, task.train, criterion)
        confidence = _by_row(criterion.suspects())
        rates[f"Rate: {title}"], precisions[f"Precision: {title}"] = percent(confidence), _precision(task, confidence)
    own = probs_of(train(network(task, seed), task.train), task.train).gather(1, task.train.y[:, None])[:, 0]
    return rates | precisions | {"Precision: plain training": _precision(task, -own)}


def review(name: str, place: Workplace, seed: int) -> dict[str, float]:
    """Spend one budget on a random trusted set, or three quarters of it on rounds of the top suspects."""
    task, figures = load(name, place, seed), {}
    assert task.truth is not None
    budget = len(task.trusted)
    for title, random_rows in {"All on random rows": budget, "Three quarters on suspects": budget // 4}.items():
        model = network(task, seed)
        criterion = lt.SoftLabelBank(model, task.trusted[:random_rows].dataset(), task.train.y)
        for epoch in epochs_of(model, task.train, criterion):
            if epoch in _ROUNDS and random_rows < budget:
                rows = criterion.suspects().index[: (budget - random_rows) // len(_ROUNDS)]
                criterion.verify(rows, task.truth[rows])
        figures[title] = accuracy(model, task.test)
    return figures


def _by_row(suspects: lt.Suspects) -> Any:
    return suspects.confidence[np.argsort(suspects.index)]


def _precision(task: Task, suspicion: Any) -> float:
    """Average precision at finding the wrong labels, in percent."""
    assert task.truth is not None
    wrong = task.train.y != task.truth
    return 100 * average_precision_score(wrong, suspicion) if wrong.any() else np.nan


FROM_PROBABILITIES = Table(("clean", *NOISY), from_probabilities)
FROM_TRAINING = Table(("clean", *NOISY), from_training)
REVIEW = Table(("cifar10n", "texts"), review)
