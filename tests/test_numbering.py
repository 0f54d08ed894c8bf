"""Trusted rows that are numbered otherwise than the training rows, told apart from heavy noise."""

import warnings

import numpy as np
import pytest
import torch
from support import META, assert_same, blobs, build, mlp, train
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta import numbering

CLASSES = 6
X, TRUE = blobs(1500, CLASSES)
DRAW = torch.rand(1500, generator=torch.Generator().manual_seed(1))
LIGHT = lt.UniformNoiser(0.2, 0).corrupt(TRUE)
REST = torch.arange(1200, 1500)
WITHOUT_2 = REST[TRUE[REST] != 2]
SHIFTED = TRUE - (TRUE > 2).long()


def run(kind, given, rows, true, steps=17, lr=3e-3, training_rows=1200):
    model, given = mlp(classes=CLASSES), given[:training_rows]
    criterion = build(kind, model, TensorDataset(X[rows], true[rows]), given, 99 if "published" in kind else 0)
    train(model, criterion, X, given, steps, 64, torch.optim.Adam(model.parameters(), lr))
    return model, criterion


@pytest.mark.parametrize("kind", META)
def test_a_trusted_folder_that_lacks_a_class_is_reported_once_with_the_classes_that_moved(kind):
    with pytest.warns(lt.TransitionWarning, match=r": 2 looks like 3, 3 looks like 4, 4 looks like 5\.") as seen:
        run(kind, LIGHT, WITHOUT_2, SHIFTED, 65)
    assert len(seen) == 1


def test_a_training_folder_that_lacks_a_class_is_reported():
    given = (LIGHT - (LIGHT > 2).long()).masked_fill((LIGHT == 2) | (TRUE == 2), -100)
    with pytest.warns(lt.TransitionWarning, match="4 looks like 3, 5 looks like 4"):
        run("bank", given, REST, TRUE, 65)


def test_two_swapped_classes_are_reported_and_the_check_leaves_the_run_as_it_was(monkeypatch):
    swapped = TRUE.where(TRUE > 1, 1 - TRUE)
    with pytest.warns(lt.TransitionWarning, match=r": 0 looks like 1, 1 looks like 0\."):
        checked = run("net", LIGHT, REST, swapped, 65)
    monkeypatch.setattr(numbering, "_STEPS", ())
    for ours, other in zip(checked, run("net", LIGHT, REST, swapped, 65)):
        assert_same(ours.state_dict(), other.state_dict())


def feature_dependent(rate):
    centres = torch.stack([X[c == TRUE].mean(0) for c in range(CLASSES)])
    probs = (-torch.cdist(X, centres)).softmax(1)
    return lt.FeatureDependentNoiser(rate, 0).corrupt(TRUE, probs=probs)


@pytest.mark.parametrize(
    "given",
    [lt.UniformNoiser(0.8, 0).corrupt(TRUE), TRUE.where(DRAW > 0.4, (TRUE + 1) % CLASSES), feature_dependent(0.6)],
    ids=["uniform", "pairs", "feature-dependent"],
)
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (REST, {}),
        (REST, {"lr": 1e-5}),
        (REST, {"training_rows": 128}),
        (WITHOUT_2, {}),
        (REST[DRAW.flip(0)[REST] < 0.5 ** TRUE[REST]], {}),
    ],
    ids=["fair", "barely trained", "few rows", "a class short", "skewed"],
)
def test_heavy_noise_is_not_taken_for_another_numbering(given, rows, options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        run("bank", given, rows, TRUE, 65, **options)
    assert not seen


def test_labels_nearby_against_a_count_by_hand():
    rng = np.random.default_rng(0)
    ours, others, own = rng.normal(size=(40, 3)), rng.normal(size=(54, 3)), rng.integers(3, size=40)
    labels, expected = (others + rng.normal(size=(54, 3)) / 2).argmax(1), []
    for row, label in zip(ours, own):
        votes = np.bincount(labels[np.argsort((others - row).var(1))[:9]], minlength=3)
        rival = votes.max() - 1.5
        expected.append(votes.argmax() if rival > 2 * votes[label] else -100 if rival > votes[label] else label)
    found = numbering.labels_nearby(*map(torch.tensor, (ours, own, others, labels)))
    assert found.tolist() == expected and -100 in expected
