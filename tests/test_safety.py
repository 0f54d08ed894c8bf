"""Never worse than doing nothing: a quick, seeded slice. Each case trains plainly and with the defaults."""

from functools import cache

import pytest
import torch
from support import DEFAULTS, accuracy, blobs, build, mlp, plain, train
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

USUAL = {"rows": 2000, "classes": 5, "noise": 0.3, "spread": 2.0, "skew": 1.0, "batch": 64, "steps": 400}
USUAL |= {"optimizer": "AdamW", "lr": 3e-3, "warmup": 100, "trusted": 100, "known": 1000, "hidden": 64}
CASES = {
    "usual": {},
    "clean": {"noise": 0.0},
    "clean and hard": {"noise": 0.0, "spread": 4.0},
    "clean, no warm-up": {"noise": 0.0, "warmup": 0},
    "no warm-up": {"warmup": 0},
    "late warm-up": {"warmup": 380},
    "slow SGD": {"optimizer": "SGD", "lr": 0.003},
    "fast SGD": {"optimizer": "SGD", "lr": 0.2},
    "fast Adam": {"optimizer": "Adam", "lr": 0.03},
    "two classes": {"classes": 2},
    "a hundred classes": {"classes": 100, "spread": 1.0, "rows": 6000, "batch": 128},
    "skewed": {"skew": 0.35},
    "clean and skewed": {"skew": 0.35, "noise": 0.0},
    "three trusted rows": {"trusted": 3},
    "trusted rows of two classes": {"known": 2},
    "tiny batches": {"batch": 2, "steps": 1000, "warmup": 250, "lr": 1e-3},
    "one batch": {"batch": 2000, "steps": 60, "warmup": 15, "lr": 1e-2},
}


@cache
def run(kind, columns, seed=0, **changes):
    """Accuracy on a balanced test set, so that losing a rare class shows."""
    c = USUAL | changes
    shape = {"classes": c["classes"], "spread": c["spread"]}
    x, true = blobs(c["rows"] + 1000, seed=seed, shares=c["skew"] ** torch.arange(c["classes"]), **shape)
    given = lt.UniformNoiser(c["noise"], seed).corrupt(true)
    verified = c["rows"] + (true[c["rows"] :] < c["known"]).nonzero()[: c["trusted"], 0]
    trusted = TensorDataset(*(x[verified], true[verified], given[verified])[:columns]) if columns else None
    x, given, model = x[: c["rows"]], given[: c["rows"]], mlp(classes=c["classes"], hidden=c["hidden"], seed=seed)
    criterion = plain if kind == "plain" else build(kind, model, trusted, given, c["warmup"])
    momentum = {"momentum": 0.9} if c["optimizer"] == "SGD" else {}
    optimizer = getattr(torch.optim, c["optimizer"])(model.parameters(), c["lr"], **momentum)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, c["steps"])
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    train(model, criterion, x, given, c["steps"], c["batch"], optimizer)
    return accuracy(model, *blobs(10_000, seed=1000, **shape))


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [0, 2, 3], ids=["untrusted", "x,y", "x,y,given"])
@pytest.mark.parametrize("case", CASES)
def test_no_more_than_a_point_under_plain_training(kind, columns, case):
    assert run(kind, columns, **CASES[case]) >= run("plain", 0, **CASES[case]) - 1


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [0, 2, 3])
def test_well_above_plain_training_when_it_memorises(kind, columns):
    long = {"noise": 0.5, "steps": 800, "lr": 1e-2}
    assert run(kind, columns, **long) > run("plain", 0, **long) + 8
