"""The time of every public call that is not a training step."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

from ..datasets import load
from ..models import mlp
from ..presets import PRESETS


def seconds(action: Callable[[], Any], repeats: int = 3) -> float:
    """The best of a few tries, or the first if it is slow."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < 4:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _blobs(rows: int, classes: int, width: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Features, probabilities, and labels of which 30% are wrong."""
    rng = np.random.default_rng(0)
    true = rng.integers(classes, size=rows)
    logits = rng.standard_normal((rows, classes), np.float32)
    logits[np.arange(rows), true] += 4
    centres = rng.standard_normal((classes, width), np.float32) / 4
    features = centres[true] + rng.standard_normal((rows, width), np.float32)
    return features, torch.from_numpy(logits).softmax(1).numpy(), lt.UniformNoiser(0.3, 0).corrupt(true)


def peers() -> Iterator[str]:
    from cleanlab.benchmarking.noise_generation import generate_noisy_labels
    from cleanlab.count import estimate_py_and_noise_matrices_from_probabilities as estimate
    from cleanlab.rank import get_label_quality_scores

    _, probs, given = _blobs(10**6, 100, 0)
    many, T = np.random.default_rng(0).integers(10, size=10**7), lt.uniform_matrix(10, 0.4)
    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "estimate T, 1M x 100": (lambda: lt.TransitionEstimator().fit(probs, given), lambda: estimate(given, probs)),
        "rank suspects, 1M x 100": (
            lambda: lt.rank_suspects(probs, given),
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
    from cleanlab.classification import CleanLearning
    from sklearn.linear_model import LogisticRegression

    task = load(data, PRESETS["mlp"].columns["cifar10n"], 0, cache)
    x, y, test_x, test_y = (torch.as_tensor(part).cpu().numpy() for r in (task.train, task.test) for part in (r.x, r.y))
    for name, model in {
        "NoisyLabelClassifier": lt.NoisyLabelClassifier(random_state=0),
        "CleanLearning": CleanLearning(LogisticRegression(), seed=0, find_label_issues_kwargs={"n_jobs": 1}),
    }.items():
        yield f"{name}: {seconds(partial(model.fit, x, y)):.1f} s, accuracy {100 * model.score(test_x, test_y):.1f}"


def others() -> Iterator[str]:
    for code in (
        "import torch; torch.optim.SGD([torch.ones(1)])",  # what any training program pays
        *(
            f"from labelnoise_toolkit import {name}"
            for name in ("UniformNoiser", "SoftLabelBank", "NoisyLabelClassifier")
        ),
    ):
        yield f"{code}: {seconds(partial(subprocess.run, [sys.executable, '-c', code], check=True)):.2f} s"
    with TemporaryDirectory() as folder:
        small, large = (_calls(rows, Path(folder)) for rows in (1000, 100_000))
        for name in small:
            yield f"{name}: {seconds(small[name]):.3f} s on 1,000 rows, {seconds(large[name]):.3f} s on 100,000"


def _calls(rows: int, folder: Path) -> dict[str, Callable[[], Any]]:
    features, probs, given = _blobs(rows, 10, 128)
    x, y, names = torch.from_numpy(features), torch.from_numpy(given), [f"class {label}" for label in given]
    model, dataset, suspects = mlp((128,), 10), TensorDataset(x, y), lt.rank_suspects(probs, given)
    bank, net = lt.SoftLabelBank(model, None, y, warmup_steps=0), lt.MetaLabelNet(model, None, warmup_steps=0)
    for criterion in (bank, net):
        criterion(model(x[:256]), y[:256], inputs=x[:256], index=torch.arange(256))
    return {
        "UniformNoiser, a list of strings": lambda: lt.UniformNoiser(0.4, 0).corrupt(names),
        "FeatureDependentNoiser, probs": lambda: lt.FeatureDependentNoiser(0.4, 0).corrupt(given, probs=probs),
        "FeatureDependentNoiser, features": lambda: lt.FeatureDependentNoiser(0.4, 0).corrupt(given, features),
        "LocallyConcentratedNoiser": lambda: lt.LocallyConcentratedNoiser(0.4, 0).corrupt(given, features),
        "TransitionEstimator, probs": lambda: lt.TransitionEstimator().fit(probs, given),
        "TransitionEstimator, features": lambda: lt.TransitionEstimator().fit(probs, given, features=features),
        "rows_to_verify, 200": lambda: lt.rows_to_verify(features, 200, random_state=0),
        "predict_probs": lambda: lt.predict_probs(model, dataset),
        "SoftLabelBank.suspects": bank.suspects,
        "MetaLabelNet.suspects": lambda: net.suspects(dataset),
        "Suspects.to_csv": lambda: suspects.to_csv(folder / "suspects.csv"),
        "NoisyLabelClassifier.fit": lambda: lt.NoisyLabelClassifier(random_state=0).fit(features, given),
    }
