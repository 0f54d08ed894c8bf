"""`NoisyLabelClassifier` beside cross-validated logistic regression, and CleanLearning at the penalty that it chose."""

from functools import partial
from typing import Any

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import StandardScaler

import labelnoise_toolkit as lt

from ..datasets.texts import read_corpus
from ..runner import Workplace
from .tasks import Table, load, percent

_ROWS = 5000
_PENALTIES = np.logspace(4, -2, 7)
_SMALL = {
    "digits": (partial(datasets.load_digits, return_X_y=True), lt.pair_flip_matrix(10, 0.3)),
    "cancer": (partial(datasets.load_breast_cancer, return_X_y=True), lt.uniform_matrix(2, 0.2)),
    "wine": (partial(datasets.load_wine, return_X_y=True), lt.uniform_matrix(3, 0.2)),
    "moons": (partial(datasets.make_moons, 6000, noise=0.2, random_state=0), lt.uniform_matrix(2, 0.2)),
}


def measure(name: str, place: Workplace, seed: int) -> dict[str, float]:
    x, given, true, test_x, test = _read(name, place, seed)
    search = GridSearchCV(LogisticRegression(max_iter=300), {"alpha": _PENALTIES}, cv=3).fit(x, given)
    logistic = LogisticRegression(max_iter=300, **search.best_params_)
    models = {
        "Logistic regression": search,
        "CleanLearning": CleanLearning(logistic, seed=seed, find_label_issues_kwargs={"n_jobs": 1}).fit(x, given),
        "Ours": lt.NoisyLabelClassifier(random_state=seed).fit(x, given),
    }
    return {"Wrong": percent(given != true)} | {
        title: percent(m.predict(test_x) == test) for title, m in models.items()
    }


def _read(name: str, place: Workplace, seed: int) -> tuple[Any, ...]:
    """Features, given and true labels; then the test rows' features and labels."""
    if name == "texts":
        corpus = read_corpus(place.data)
        rows = np.random.default_rng(seed).permutation(len(corpus.train))[:_ROWS].tolist()
        words = TfidfVectorizer(sublinear_tf=True)
        x, test_x = words.fit_transform([corpus.train[row] for row in rows]), words.transform(corpus.test)
        return x, corpus.given[rows].numpy(), corpus.true[rows].numpy(), test_x, corpus.test_true.numpy()
    if name in _SMALL:
        source, T = _SMALL[name]
        x, test_x, true, test = train_test_split(*source(), test_size=0.5, random_state=seed)
        given = lt.ClassDependentNoiser(T, seed).corrupt(true)
    else:
        task, rows = load(name, place, seed), np.random.default_rng(seed).permutation(2 * _ROWS)[:_ROWS].tolist()
        x, given, true = (torch.as_tensor(part).numpy()[rows] for part in (task.train.x, task.train.y, task.truth))
        test_x, test = torch.as_tensor(task.test.x).numpy(), task.test.y.numpy()
    scaler = StandardScaler().fit(x)
    return scaler.transform(x), given, true, scaler.transform(test_x), test


TABLE = Table(("texts", "cifar10n", *_SMALL), measure)
