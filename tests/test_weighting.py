"""Class weights, row weights and label smoothing."""

import numpy as np
import pytest
import torch
from support import ALL, META, setup
from torch.nn import functional as F

import labelnoise_toolkit as lt

LOSSES = [kind for kind in ALL if kind not in META]
WEIGHT, ROWS = torch.tensor([0.02, 0.0, 0.05], dtype=torch.float64), torch.arange(12)
LOGITS = torch.randn(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
TARGET = torch.tensor([0, 1, 2, -100] * 3)
AS_CROSS_ENTROPY = {
    "forward": lambda **options: lt.ForwardCorrection(np.eye(3), **options),
    "reweight": lambda **options: lt.ImportanceReweight(np.eye(3), **options),
    "revision": lambda **options: lt.TRevision(np.eye(3), **options),
    "published revision": lambda **options: lt.TRevision.as_published(np.eye(3), **options),
    "gce": lambda **options: lt.GCE(1e-12, **options),
    "sce": lambda **options: lt.SCE(1, 0, **options),
    "bootstrap": lambda **options: lt.Bootstrap(1, **options),
    "elr": lambda **options: lt.ELR(12, strength=0, **options),
}


@pytest.mark.parametrize("kind", AS_CROSS_ENTROPY)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weight", "smoothing"), [(WEIGHT, 0.0), (None, 0.2), (WEIGHT, 0.2)])
def test_weight_and_smoothing_are_torchs(kind, reduction, weight, smoothing):
    options = {"reduction": reduction, "weight": weight, "label_smoothing": smoothing}
    losses = AS_CROSS_ENTROPY[kind](**options)(LOGITS, TARGET, index=ROWS), F.cross_entropy(LOGITS, TARGET, **options)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss.sum(), LOGITS)) for loss in losses))


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_rows_weight_counts_it_that_many_times(kind, reduction):
    first, second = (setup(kind, reduction=reduction, weight=[1, 2, 3], label_smoothing=0.1)[1] for _ in range(2))
    counts = ROWS % 5
    rows = ROWS.repeat_interleave(counts)
    weighted = first(LOGITS, TARGET, index=ROWS, sample_weight=counts.tolist())
    torch.testing.assert_close(weighted, second(LOGITS[rows], TARGET[rows], index=rows))


def test_a_batch_with_no_weight_has_no_loss_and_no_gradient():
    loss = lt.GCE()(LOGITS, TARGET, sample_weight=torch.zeros(12))
    assert loss == 0 and not torch.autograd.grad(65536 * loss, LOGITS)[0].any()


def test_a_number_as_elrs_weight_is_its_strength():
    old, new = lt.ELR(12, weight=5), lt.ELR(12, strength=5)
    assert old(LOGITS, TARGET, index=ROWS) == new(LOGITS, TARGET, index=ROWS) != lt.ELR(12)(LOGITS, TARGET, index=ROWS)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"weight": [1, 2]}, None, "2 entries for 3 classes"),
        ({"weight": [1, -1, 1]}, None, "not negative"),
        ({"weight": [1, np.inf, 1]}, None, "finite"),
        ({"weight": 2.0}, None, "one number for each class"),
        ({"label_smoothing": 10}, None, "fraction"),
        ({}, torch.ones(12, 1), "one a row"),
        ({}, -torch.ones(12), "negative"),
        ({}, [np.nan] * 12, "non-finite"),
    ],
)
def test_bad_weights_are_refused(options, rows, message):
    with pytest.raises(ValueError, match=message):
        lt.GCE(**options)(LOGITS, TARGET, sample_weight=rows)
