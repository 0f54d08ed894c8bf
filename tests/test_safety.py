"""Never worse than doing nothing: a quick, seeded slice. Each case trains plainly and with the defaults."""

from functools import cache

import pytest
import torch
from support import DEFAULTS, LOOKAHEAD, accuracy, blobs, build, mlp, plain, train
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
    "one epoch": {"rows": 6400, "steps": 100, "warmup": 0},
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


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize(("kind", "columns"), list(zip(LOOKAHEAD, [2, 3])))
@pytest.mark.parametrize("case", CASES)
def test_nor_is_the_look_ahead(kind, columns, case):
    seeds = range(4 if case in ("skewed", "slow SGD") else 1)  # these two move by points between seeds
    changes = [run(kind, columns, seed, **CASES[case]) - run("plain", 0, seed, **CASES[case]) for seed in seeds]
    assert sum(changes) / len(changes) >= -1


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [0, 2, 3])
def test_well_above_plain_training_when_it_memorises(kind, columns):
    long = {"noise": 0.5, "steps": 800, "lr": 1e-2}
    assert run(kind, columns, **long) > run("plain", 0, **long) + 8


def fit(kind, x, given, batches, columns=0):
    """With no warm-up. ``batches`` are row numbers, which only the bank is told."""
    model, (rows, true) = mlp(classes=5, hidden=64), blobs(100, 5, spread=2.0, seed=7)
    trusted = TensorDataset(*(rows, true, true)[:columns]) if columns else None
    criterion = plain if kind == "plain" else build(kind, model, trusted, given, 0)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for index in batches:
        optimizer.zero_grad()
        loss = criterion(model(x[index]), given[index], inputs=x[index], index=index if kind == "bank" else None)
        loss.backward(), optimizer.step(), losses.append(loss.item())
    test, truth = blobs(10_000, 5, spread=2.0, seed=1000)
    return accuracy(model, test, truth), plain(model(test), truth).item(), torch.tensor(losses)


def shuffled(rows, epochs):
    rng = torch.Generator().manual_seed(0)
    return [index for _ in range(epochs) for index in torch.randperm(rows, generator=rng).split(64)]


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [0, 2])
@pytest.mark.parametrize("order", ["shuffled", "not shuffled"])
def test_rows_sorted_by_class_do_no_harm(kind, columns, order):
    x, true = blobs(2000, 5, spread=2.0)
    given, rows = lt.UniformNoiser(0.2, 0).corrupt(true).sort(stable=True)
    batches = shuffled(2000, 15) if order == "shuffled" else 15 * torch.arange(2000).split(64)
    assert fit(kind, x[rows], given, batches, columns)[0] >= fit("plain", x[rows], given, batches)[0] - 1


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [0, 2, 3])
def test_clean_labels_keep_their_log_loss(kind, columns):
    (x, true), batches = blobs(2000, 5, spread=2.0), shuffled(2000, 10)
    assert fit(kind, x, true, batches, columns)[1] <= fit("plain", x, true, batches)[1] + 0.05


@pytest.mark.parametrize("kind", DEFAULTS)
def test_it_finds_its_own_start_even_with_no_index_and_its_loss_falls_but_not_below_zero(kind):
    (x, true), batches = blobs(2000, 5, spread=2.0), shuffled(2000, 40)
    given = lt.UniformNoiser(0.4, 0).corrupt(true)
    (score, log_loss, losses), baseline = fit(kind, x, given, batches), fit("plain", x, given, batches)
    assert score > baseline[0] + 10 and log_loss < baseline[1]
    assert losses.min() >= 0 and losses[-64:].mean() < losses[:64].mean() / 2


@pytest.mark.parametrize(
    ("rows", "classes", "noise", "seed"), [(333, 2, 0.3, 12), (600, 5, 0.0, 11), (600, 5, 0.0, 12), (600, 5, 0.0, 15)]
)
def test_a_few_held_out_rows_cannot_turn_the_labels_against_themselves(rows, classes, noise, seed):
    """Wide, small data is memorised at once. With these seeds the held-out rows overstate by how much."""
    (x, true), scores = blobs(rows, classes, 90, 5.0, seed), []
    given = lt.UniformNoiser(noise, seed).corrupt(true)
    for robust in False, True:
        model = mlp(90, classes, 64, seed)
        criterion = build("bank", model, None, given, 60) if robust else plain
        train(model, criterion, x, given, 300, 64, torch.optim.AdamW(model.parameters(), 3e-3))
        scores.append(accuracy(model, *blobs(3000, classes, 90, 5.0, 999)))
    assert scores[1] >= scores[0] - 1.5


@pytest.mark.parametrize(
    ("label_weight", "skew", "followed"), [(1, 0.9, "labels"), (0, 0.9, "trusted rows"), (0, 0.4, "labels")]
)
def test_biased_labels_give_up_their_class_shares_unless_trusted_rows_are_plainly_skewed(label_weight, skew, followed):
    (x, given), model = blobs(2000, 5, spread=2.0), mlp(classes=5, hidden=64)
    rows, true = blobs(200, 5, spread=2.0, seed=1, shares=skew ** torch.arange(5))
    criterion = build("bank", model, TensorDataset(rows, true), given, 0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    train(model, criterion, x, given, 60, 64, optimizer)
    criterion.method.trusted_fit.bias.label_weight.fill_(label_weight)
    train(model, criterion, x, given, 200, 64, optimizer, start=60)
    noise = criterion.method.noise
    shares = {"labels": noise.label_shares, "trusted rows": (true.bincount() + 1) / 205}
    torch.testing.assert_close(noise.class_shares, shares[followed])
