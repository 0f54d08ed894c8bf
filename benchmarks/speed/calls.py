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

from ..models import mlp

type Calls = dict[str, Callable[[], Any]]
_SIZES, _CLASSES, _VERIFIED = (1000, 100_000, 1_000_000), 10, 300


def seconds(action: Callable[[], Any], repeats: int = 3) -> float:
    """The best of a few tries, or the first if it is slow."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < 4:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def blobs(rows: int, classes: int, width: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Features, probabilities, and labels of which 30% are wrong."""
    rng = np.random.default_rng(0)
    true = rng.integers(classes, size=rows)
    logits = rng.standard_normal((rows, classes), np.float32)
    logits[np.arange(rows), true] += 4
    centres = rng.standard_normal((classes, width), np.float32) / 4
    features = centres[true] + rng.standard_normal((rows, width), np.float32)
    return features, torch.from_numpy(logits).softmax(1).numpy(), lt.UniformNoiser(0.3, 0).corrupt(true)


def others() -> Iterator[str]:
    for code in (
        "import torch; torch.optim.SGD([torch.ones(1)])",  # what any training program pays
        *(
            f"from labelnoise_toolkit import {name}"
            for name in ("UniformNoiser", "SoftLabelBank", "NoisyLabelClassifier")
        ),
    ):
        yield f"{code}: {seconds(partial(subprocess.run, [sys.executable, '-c', code], check=True)):.2f} s"
    for rows in _SIZES:
        with TemporaryDirectory() as folder:
            data = blobs(rows, _CLASSES, 128)
            calls = _array_calls(*data, Path(folder)) | _criterion_calls(*data)
            for name, call in (calls | _training_calls(*data) if rows < _SIZES[-1] else calls).items():
                yield f"{rows:,} rows, {name}: {seconds(call):.3f} s"


def _array_calls(features: NDArray[Any], probs: NDArray[Any], given: NDArray[Any], folder: Path) -> Calls:
    names, suspects = [f"class {label}" for label in given], lt.rank_suspects(probs, given)
    checked, T = dict(enumerate(probs[:_VERIFIED].argmax(1).tolist())), lt.uniform_matrix(_CLASSES, 0.3)
    votes, marks = np.c_[given, probs.argmax(1), given], (features[:, :_CLASSES] > 0).astype(int)
    lines = (f"{row},{checked.get(row, '')}\n" for row in range(len(given)))
    (folder / "checked.csv").write_text("index,true_label\n" + "".join(lines))
    return {
        "UniformNoiser, a list of strings": lambda: lt.UniformNoiser(0.4, 0).corrupt(names),
        "FeatureDependentNoiser, probs": lambda: lt.FeatureDependentNoiser(0.4, 0).corrupt(given, probs=probs),
        "MultiLabelNoiser": lambda: lt.MultiLabelNoiser(0.3, random_state=0).corrupt(marks),
        "TransitionEstimator, probs": lambda: lt.TransitionEstimator().fit(probs, given),
        "TransitionEstimator, features": lambda: lt.TransitionEstimator().fit(probs, given, features=features),
        "rank_suspects": lambda: lt.rank_suspects(probs, given),
        "rank_suspects, trusted": lambda: lt.rank_suspects(probs, given, trusted=checked),
        "Suspects.summary": suspects.summary,
        "Suspects.to_csv": lambda: suspects.to_csv(folder / "suspects.csv"),
        "read_verified": lambda: lt.read_verified(folder / "checked.csv", _CLASSES),
        "estimate_accuracy, T": lambda: lt.estimate_accuracy(probs, given, T=T),
        "estimate_accuracy, trusted": lambda: lt.estimate_accuracy(probs, given, trusted=checked),
        "rows_to_verify, 200": lambda: lt.rows_to_verify(features, 200, random_state=0),
        "Votes": lambda: lt.Votes(votes),
    }


def _criterion_calls(features: NDArray[Any], probs: NDArray[Any], given: NDArray[Any]) -> Calls:
    """For tokens, each row is one of them."""
    x, y, votes = torch.from_numpy(features), torch.from_numpy(given), lt.Votes(np.c_[given, probs.argmax(1), given])
    model, dataset, first = mlp((128,), _CLASSES), TensorDataset(x, y), torch.arange(256)
    bank, voted, net = (
        lt.SoftLabelBank(model, None, y),
        lt.SoftLabelBank(model, None, votes),
        lt.MetaLabelNet(model, None),
    )
    for criterion in (bank, voted, net):
        criterion(model(x[first]), y[first], inputs=x[first], index=first)
    tagger, words, tags = torch.nn.Linear(128, _CLASSES), x.view(-1, 50, 128), y.view(-1, 50)
    tagging = lt.MetaLabelNet(tagger, None)
    return {
        "predict_probs": lambda: lt.predict_probs(model, dataset),
        "SoftLabelBank.suspects": bank.suspects,
        "SoftLabelBank.verify": lambda: bank.verify(first, y[first]),
        "SoftLabelBank.annotators": voted.annotators,
        "SoftLabelBank, save and load": lambda: bank.load_state_dict(bank.state_dict()),
        "MetaLabelNet.suspects": lambda: net.suspects(dataset),
        "MetaLabelNet, one call on tokens": lambda: tagging(tagger(words), tags, inputs=words).backward(),
        "MetaLabelNet.suspects, tokens": lambda: tagging.suspects(TensorDataset(words, tags)),
    }


def _training_calls(features: NDArray[Any], probs: NDArray[Any], given: NDArray[Any]) -> Calls:
    """These fit models to all rows, so the largest size is left out."""
    return {
        "FeatureDependentNoiser, features": lambda: lt.FeatureDependentNoiser(0.4, 0).corrupt(given, features),
        "LocallyConcentratedNoiser": lambda: lt.LocallyConcentratedNoiser(0.4, 0).corrupt(given, features),
        "NoisyLabelClassifier.fit": lambda: lt.NoisyLabelClassifier(random_state=0).fit(features, given),
    }
