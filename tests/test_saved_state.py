"""State that earlier releases saved. Each fixture holds criteria and their models after 20 steps of 128 rows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEFAULTS, PUBLISHED, RELABELLERS, assert_same, blobs, build, mlp, noisy_blobs, snapshot, train
from torch.nn import functional as F

X, _, TRUSTED = noisy_blobs(trusted=48)
TRUE = blobs(304)[1][:256]


def load(version, kind):
    fixture = torch.load(Path(__file__).with_name(f"state_v{version}.pt"), weights_only=True)
    y, model, saved = (
        fixture["bank"]["criterion"]["labels" if version < 3 else "labels.values"],
        mlp(),
        fixture[kind]["criterion"],
    )
    criterion = build(kind, model, TRUSTED, y)
    model.load_state_dict(fixture[kind]["model"])
    criterion.load_state_dict(saved)
    return model, criterion, y, saved


@pytest.mark.parametrize(
    ("version", "kind"),
    [(1, k) for k in ["revision", "elr", *DEFAULTS, *PUBLISHED]]
    + [(2, k) for k in DEFAULTS]
    + [(3, k) for k in RELABELLERS],
)
def test_training_goes_on_and_the_state_saves_in_todays_format(version, kind):
    model, criterion, y, _ = load(version, kind)
    assert criterion.step == 20
    again = build(kind, model, TRUSTED, y)
    again.load_state_dict(criterion.state_dict())
    assert_same(again.state_dict(), criterion.state_dict())
    assert train(model, criterion, X, y, 60, batch=128, start=20).isfinite().all() and criterion.step == 60
    if kind in DEFAULTS:
        assert (model(X).argmax(1) == TRUE).float().mean() > 0.95


@pytest.mark.parametrize("version", [1, 2])
def test_a_banks_soft_labels_and_suspects_are_those_that_were_saved(version):
    _, criterion, y, saved = load(version, "bank")
    expected = F.normalize(saved["bank"].double(), p=1, dim=1)
    torch.testing.assert_close(criterion.soft_labels.double(), expected, rtol=1e-5, atol=0)
    support, suspects = expected[range(256), y].numpy(), criterion.suspects()
    assert suspects.index.tolist() == support.argsort().tolist()
    assert suspects.suggested.tolist() == expected.argmax(1)[suspects.index].tolist()
    np.testing.assert_allclose(suspects.confidence, 1 - support[suspects.index], atol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_a_net_labels_inputs_at_once_with_its_saved_weights_matrix_and_gaussian_process(version):
    _, criterion, y, saved = load(version, "net")
    slow = mlp()
    slow.load_state_dict({key[8:]: value for key, value in saved.items() if key.startswith("encoder.")})
    first, second, last = (F.normalize(slow[:depth](X)) for depth in (0, 2, 4))
    old = {key[8:]: value for key, value in saved.items() if key.startswith("trusted.")}
    near = (-old["sharpness"] * torch.cdist(last, old["centres"] / 2 / old["sharpness"]).square()).exp()
    shared = near @ old["dual"].T + first @ old["weight0"].T + second @ old["weight1"].T + old["bias"].T
    weights, local = saved["trust"] * old["pool"][0].clamp(min=0), near * old["members"][y] @ old["dual"].T
    expected = slow(X) + weights[1] * shared + weights[2] * local + saved["noisy.transition"].T[y].log()
    torch.testing.assert_close(criterion.soft_labels(X, y), expected.softmax(1), rtol=0, atol=1e-4)
    assert (criterion.soft_labels(X).argmax(1) == TRUE).float().mean() > 0.9


def test_the_other_criteria_keep_every_tensor():
    for kind in "revision", "elr", "published bank", "published net":
        _, criterion, _, saved = load(1, kind)
        loaded = [value for value in criterion.state_dict().values() if value.dim()]
        for key, value in saved.items():
            assert not value.dim() or any(torch.equal(value, other) for other in loaded), key
    _, criterion, y, saved = load(1, "published bank")
    torch.testing.assert_close(criterion.soft_labels, (saved["bank"] + 10 * F.one_hot(y)).softmax(1))
    assert torch.equal(load(1, "revision")[1].transition, load(1, "revision")[3]["transition"])


@pytest.mark.parametrize("kind", DEFAULTS)
def test_loading_leaves_nothing_of_what_the_criterion_had_learned(kind):
    model, fresh, y, saved = load(2, kind)
    used = build(kind, model, TRUSTED, y)
    train(model, used, X, y, 9)
    used.load_state_dict(saved)
    assert_same(used.state_dict(), fresh.state_dict())


def test_old_state_with_an_entry_missing_is_refused_and_changes_nothing():
    _, criterion, _, saved = load(2, "bank")
    before = snapshot(criterion)
    with pytest.raises(ValueError, match="missing"):
        criterion.load_state_dict({key: value for key, value in saved.items() if key != "bank"})
    assert_same(before, criterion.state_dict())


@pytest.mark.parametrize("kind", RELABELLERS)
def test_format_3_loads_unchanged(kind):
    _, criterion, _, saved = load(3, kind)
    assert_same(criterion.state_dict(), saved)


@pytest.mark.parametrize(
    ("version", "kind", "key"), [(1, "elr", "history"), (2, "bank", "bank"), (3, "bank", "method.bank.model.values")]
)
@pytest.mark.parametrize("damage", [lambda t: t[:100], lambda t: t[:, :2], lambda t: t * torch.nan])
def test_old_state_with_a_damaged_table_is_refused_and_changes_nothing(version, kind, key, damage):
    _, criterion, _, saved = load(version, kind)
    before = snapshot(criterion)
    with pytest.raises(ValueError, match="The state"):
        criterion.load_state_dict({**saved, key: damage(saved[key])})
    assert_same(before, criterion.state_dict())
