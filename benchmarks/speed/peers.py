"""The array tools, side by side with cleanlab's."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from cleanlab.benchmarking.noise_generation import generate_noisy_labels
lazy from cleanlab.classification import CleanLearning
lazy from cleanlab.count import estimate_py_and_noise_matrices_from_probabilities as estimate
lazy from cleanlab.filter import find_label_issues
lazy from cleanlab.rank import get_label_quality_scores
lazy from sklearn.linear_model import LogisticRegression

import labelnoise_toolkit as lt

from ..datasets import load
from ..presets import PRESETS
from .calls import blobs, seconds


def peers() -> Iterator[str]:
    _, probs, given = blobs(10**6, 100, 0)
    many, T = np.random.default_rng(0).integers(10, size=10**7), lt.uniform_matrix(10, 0.4)
    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "estimate T, 1M x 100": (lambda: lt.TransitionEstimator().fit(probs, given), lambda: estimate(given, probs)),
        "rank and count suspects, 1M x 100": (
            lambda: lt.rank_suspects(probs, given),
            lambda: find_label_issues(given, probs, return_indices_ranked_by="self_confidence", n_jobs=1),
        ),
        "sort by the label's probability, 1M x 100": (
            lambda: lt.rank_suspects(probs, given, calibrate=False),
            lambda: np.argsort(get_label_quality_scores(given, probs)),
        ),
        "uniform noise, 10M": (
            lambda: lt.UniformNoiser(0.4, 0).corrupt(many),
            lambda: generate_noisy_labels(many, T.T),
        ),
        "class-dependent noise, 10M": (
            lambda: lt.ClassDependentNoiser(T, 0).corrupt(many),
            lambda: generate_noisy_labels(many, T.T),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        own, other = seconds(ours), seconds(theirs)
        yield f"{name}: {own:.3f} s, cleanlab {other:.3f} s, {other / own:.1f} times as fast"


def classifier(data: Path, cache: Path) -> Iterator[str]:
    """`NoisyLabelClassifier` beside cleanlab's CleanLearning, on the mlp preset's frozen features of CIFAR-10N."""
    task = load(data, PRESETS["mlp"].columns["cifar10n"], 0, cache)
    x, y, test_x, test_y = (torch.as_tensor(part).cpu().numpy() for r in (task.train, task.test) for part in (r.x, r.y))
    for name, model in {
        "NoisyLabelClassifier": lt.NoisyLabelClassifier(random_state=0),
        "CleanLearning": CleanLearning(LogisticRegression(), seed=0, find_label_issues_kwargs={"n_jobs": 1}),
    }.items():
        yield f"{name}: {seconds(partial(model.fit, x, y)):.1f} s, accuracy {100 * model.score(test_x, test_y):.1f}"
