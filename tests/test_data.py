"""Reading a loader in order, and a model's outputs as probabilities."""

import numpy as np
import pytest
import torch
from support import blobs, mlp, setup, train
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

import labelnoise_toolkit as lt

X, Y = blobs(50)
ROWS = TensorDataset(X, Y)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": BatchSampler(RandomSampler(ROWS), 8, False)},
        {"batch_sampler": [list(range(25, 50)), list(range(25))]},
        {"sampler": [0, *range(49)]},
        {"sampler": WeightedRandomSampler(torch.ones(50), 50)},
        {"sampler": BatchSampler(RandomSampler(ROWS), 8, False), "batch_size": None},
        {"batch_size": 8, "drop_last": True},
    ],
)
def test_a_loader_that_reorders_repeats_or_drops_rows_is_refused(options):
    with pytest.raises(ValueError, match="shuffles, repeats or drops"):
        lt.predict_probs(mlp(), DataLoader(ROWS, **options))


def test_a_batch_sampler_that_keeps_the_order_is_read():
    loader = DataLoader(ROWS, batch_sampler=[list(range(7)), list(range(7, 50))])
    np.testing.assert_allclose(lt.predict_probs(mlp(), loader), mlp()(X).softmax(1).detach(), rtol=1e-5)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("third", [torch.arange(256) % 7, torch.rand(256)], ids=["group", "weight"])
def test_a_rows_third_item_is_not_its_index(indexed, third):
    model, criterion, x, y = setup("net")
    train(model, criterion, x, y, 4)
    rows = TensorDataset(x, y, third)
    found = criterion.suspects(lt.IndexedDataset(rows) if indexed else rows)
    assert found.index.tolist() == criterion.suspects(TensorDataset(x, y)).index.tolist()


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_softmax_is_applied_once(last):
    expected = mlp().double()(X.double()).softmax(1).detach()
    np.testing.assert_allclose(lt.predict_probs(mlp().append(last), ROWS), expected, rtol=1e-5)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_one_output_gives_two_columns_even_if_the_logits_look_like_probabilities(last):
    model = mlp(classes=1)
    nn.init.constant_(model[-1].bias, 0.5)
    logit = model(X).detach().double().numpy()
    assert 0 < logit.min() < logit.max() < 1
    expected = 1 / (1 + np.exp(logit * [1, -1]))
    np.testing.assert_allclose(lt.predict_probs(model.append(last), ROWS), expected, rtol=1e-5)


def test_a_sigmoid_for_each_class_is_refused():
    with pytest.raises(ValueError, match="multi-label"):
        lt.predict_probs(mlp().append(nn.Sigmoid()), ROWS)
