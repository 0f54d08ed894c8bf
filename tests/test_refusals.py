"""Bad input is refused early, with its cause, and changes nothing."""

import numpy as np
import pytest
import torch
from support import (
    ALL,
    META,
    assert_same,
    build,
    mlp,
    noisy_blobs,
    setup,
    snapshot,
    train,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt

ROWS = torch.arange(32)


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, criterion, x, y = setup("bank")
    train(model, criterion, x, y, 5)
    state, trusted = snapshot(criterion), noisy_blobs()[2]
    for other, saved, message in [
        (build("bank", model, trusted, y[:100]), state, "other labels"),
        (build("bank", model, trusted, y.flip(0)), state, "other labels"),
        (build("bank", model, None, y), state, "trusted rows"),
        (build("published bank", model, trusted, y), state, "not from"),
        (build("net", model, trusted, y), state, "not from"),
        (build("bank", mlp(hidden=8), trusted, y), state, "does not fit this model"),
        (criterion, {**state, "format_version": torch.tensor(99)}, "version 99"),
        (criterion, {key: value for key, value in state.items() if key != "method.pool.weights"}, "missing"),
        (criterion, model.state_dict(), "not a criterion"),
        (lt.TRevision(np.eye(4)), lt.TRevision(np.eye(3)).state_dict(), "3 classes"),
    ]:
        before = snapshot(other)
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(saved)
        assert_same(before, other.state_dict())


@pytest.mark.parametrize("kind", ALL)
def test_bad_calls_are_refused_before_any_change_and_empty_ones_work(kind):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 4)
    before, good = snapshot(criterion), {"target": y[ROWS], "inputs": x[ROWS], "index": ROWS}
    cases = [
        ({"target": y[ROWS] + 1}, "out of range"),
        ({"target": y[ROWS] - 1}, "out of range"),
        ({"target": y[ROWS].float()}, r"long\(\)"),
        ({"target": y[:5]}, "shape"),
        ({"target": torch.full((32, 3), 1 / 3)}, "mixup"),
        ({"weight": torch.ones(3)}, "does not take"),
    ]
    cases += [({"index": None}, "IndexedDataset"), ({"index": ROWS + 250}, "256 rows")] * (kind[-3:] in ("ank", "elr"))
    cases += [({"index": ROWS + 1}, "disagrees")] * ("bank" in kind) + [({"inputs": None}, "inputs=x")] * (kind in META)
    for change, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            criterion(model(x[ROWS]), **{**good, **change})
    empty = criterion(model(x[:0]), y[:0], inputs=x[:0], index=ROWS[:0])
    empty.backward()
    assert empty == 0
    assert_same(before, criterion.state_dict())


def test_bad_set_ups_are_refused_by_the_first_call():
    x, y, trusted = noisy_blobs()
    rows, true, _ = trusted.tensors
    for form, labels, message in [
        (TensorDataset(rows[:0], true[:0]), y, "empty"),
        (iter(DataLoader(trusted)), y, "iterator"),
        ((rows, true), y, "TensorDataset"),
        (lt.IndexedDataset(TensorDataset(rows, true)), y, "unwrapped"),
        (TensorDataset(rows, true + 1), y, "out of range"),
        (TensorDataset(rows[:, :5], true), y, "cannot run"),
        ([(rows[0], "cat")], y, "class number"),
        ([(rows[0], 1, None)], y, "cannot be stacked"),
        (trusted, ["cat"] * 256, "class numbers"),
        (trusted, torch.arange(10**6), "MetaLabelNet"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model = mlp()
            train(model, build("bank", model, form, labels, warmup_steps=100), x, y, 1)
    with pytest.raises(TypeError, match="whole number"):
        lt.MetaLabelNet(mlp(), trusted, warmup_steps=0.25)


def test_inputs_that_the_model_cannot_take_are_refused_by_the_first_call():
    model, criterion, x, y = setup("net", warmup_steps=100)
    with pytest.raises(ValueError, match="cannot run on these inputs"):
        criterion(model(x), y, inputs=x[:, :5])
    assert train(model, criterion, x, y, 1).isfinite().all()


@pytest.mark.parametrize("kind", ["net", "published net"])
@pytest.mark.parametrize("form", [lambda rows: rows, list])
def test_a_bad_label_deep_in_a_large_trusted_set_is_refused_by_the_first_call(kind, form):
    model, (x, y, trusted) = mlp(), noisy_blobs(32, 1100)
    last = torch.randperm(1100, generator=torch.Generator().manual_seed(0))[-1]  # the last that a refit would read
    trusted.tensors[1][last] = 3
    criterion = build(kind, model, form(trusted), y, 100)
    with pytest.raises(ValueError, match="trusted set holds the label 3"):
        train(model, criterion, x, y, 1)
    assert criterion.step == 0


def test_one_trusted_row_that_the_model_cannot_take_is_refused_by_the_first_call():
    model, tokens = nn.Sequential(nn.Embedding(9, 3), nn.Flatten()), torch.arange(200)[:, None] % 9
    y = tokens[:, 0] % 3
    criterion = lt.MetaLabelNet(model, TensorDataset(tokens.index_fill(0, torch.tensor(150), 9), y), warmup_steps=100)
    with pytest.raises(ValueError, match="cannot run on the trusted rows"):
        train(model, criterion, tokens, y, 1)


@pytest.mark.parametrize("kind", ["bank", "published bank"])
def test_a_bank_device_that_is_not_there_is_refused_at_once(kind):
    with pytest.raises(ValueError, match="bank_device is 'cuda:99'"):
        setup(kind, bank_device="cuda:99")


@pytest.mark.parametrize("change", [{"lag": 0}, {"lag": 2}, {"held_out_share": 0.9}, {"trusted_weight": -1}])
def test_bad_settings_are_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        lt.RelabelConfig(**change)
