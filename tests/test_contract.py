"""What every criterion promises."""

import copy
import gc
import io
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support import (
    ALL,
    DEFAULTS,
    META,
    RELABELLERS,
    assert_same,
    build,
    mlp,
    noisy_blobs,
    opened,
    plain,
    setup,
    snapshot,
    train,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import labelnoise_toolkit as lt

ROWS = torch.arange(32)


def stochastic():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3))


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        x, *labels = self.rows[i]
        return x + 0.01 * (torch.rand(1) + random.random() + np.random.rand()), *labels


@pytest.mark.parametrize("kind", ALL)
def test_a_call_changes_nothing_of_the_users(kind):
    model, (x, y, trusted) = stochastic(), noisy_blobs()
    criterion = build(kind, model, DataLoader(Augmented(trusted), 8, shuffle=True), y)
    model[0].eval()

    def observe():
        tensors = {**model.state_dict(), **{f"{n}.grad": p.grad for n, p in model.named_parameters()}}
        others = [m.training for m in model.modules()], random.getstate(), np.random.get_state()[2]
        return copy.deepcopy({**tensors, "rng": torch.get_rng_state()}), others

    for _ in range(6):
        logits = model(x[ROWS])
        before = observe()
        loss = criterion(logits, y[ROWS], inputs=x[ROWS], index=ROWS)
        assert_same(before[0], observe()[0])
        assert before[1] == observe()[1] and not list(criterion.parameters())
        loss.backward()


@pytest.mark.parametrize("kind", META)
def test_warm_up_is_plain_training(kind):
    options = {"config": lt.RelabelConfig(held_out_share=0)} if kind in RELABELLERS else {}
    model, criterion, x, y = setup(kind, stochastic(), warmup_steps=12, **options)
    before = snapshot(criterion)
    train(model, criterion, x, y, 12)
    twin = stochastic()
    train(twin, plain, x, y, 12)
    assert_same(model.state_dict(), twin.state_dict(), 1e-6)
    if kind not in RELABELLERS:  # those measure from the start
        assert_same({**before, "step": torch.tensor(12), "classes": torch.tensor(3)}, criterion.state_dict())


@pytest.mark.parametrize("kind", META)
@pytest.mark.parametrize("mode", ["criterion.eval", "model.eval", "no_grad", "inference"])
def test_evaluation_is_cross_entropy_and_learns_nothing(kind, mode):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 6)
    before = snapshot(criterion)
    criterion.train(mode != "criterion.eval"), model.train(mode != "model.eval")
    with {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(mode, torch.enable_grad)():
        torch.testing.assert_close(criterion(model(x), y), plain(model(x), y))
    assert_same(before, criterion.state_dict())


def test_training_a_model_in_eval_mode_is_pointed_out():
    model, criterion, x, y = setup("net")
    with pytest.warns(UserWarning, match=r"model\.train"):
        criterion(model.eval()(x), y).backward()


@pytest.mark.parametrize("kind", ALL)
def test_reductions_agree(kind):
    results = {}
    for reduction in ("none", "sum", "mean"):
        model, criterion, x, y = setup(kind, reduction=reduction)
        for _ in range(5):  # the last trains on trusted rows too
            results[reduction] = criterion(model(x[ROWS]), y[ROWS], inputs=x[ROWS], index=ROWS)
    assert results["none"].shape == (32,)
    torch.testing.assert_close(results["none"].sum(), results["sum"])
    torch.testing.assert_close(results["none"].mean(), results["mean"])
    assert all(np.isfinite(value) for value in criterion.metrics().values())


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("stop", [0, 1, 2, 3, 11, 19])
def test_a_resumed_run_equals_an_unbroken_one(kind, stop):
    def start():
        x, y, trusted = noisy_blobs()
        model = stochastic()
        return model, opened(build(kind, model, Augmented(trusted), y)), x, y

    whole = start()
    train(*whole, 24, batch=128)
    model, criterion, x, y = start()
    train(model, criterion, x, y, stop, batch=128)
    file = io.BytesIO()
    torch.save([model.state_dict(), criterion.state_dict(), torch.get_rng_state()], file)
    file.seek(0)
    model, criterion, x, y = start()
    for load, state in zip((model.load_state_dict, criterion.load_state_dict, torch.set_rng_state), torch.load(file)):
        load(state)
    train(model, criterion, x, y, 24, batch=128, start=stop)
    assert_same(whole[0].state_dict(), model.state_dict())
    assert_same(whole[1].state_dict(), criterion.state_dict())


class Learned(lt.Criterion):
    def __init__(self):
        super().__init__()
        self.scale, self.child, self.inner = nn.Parameter(torch.rand(())), nn.Linear(3, 3), lt.ELR(256)
        self.register_buffer("shift", torch.rand(3))

    def row_losses(self, batch):
        logits = self.child(batch.logits) * self.scale + self.shift
        return self.inner(logits, batch.target, index=batch.index).expand(len(logits))


def test_a_subclass_with_parameters_buffers_and_children_saves_loads_and_casts():
    (x, y, _), saved, fresh = noisy_blobs(), Learned(), Learned()
    train(mlp(), saved, x, y, 3)
    nn.ModuleDict({"loss": fresh}).load_state_dict(nn.ModuleDict({"loss": saved}).state_dict())
    assert {"scale", "shift", "child.weight", "inner.history.values"} <= set(fresh.state_dict())
    assert_same(saved.state_dict(), fresh.state_dict())
    assert fresh.step == fresh.inner.step == 3 and fresh.double().child.weight.dtype == torch.float64
    partial = {key: value for key, value in saved.state_dict().items() if key != "scale"}
    assert Learned().load_state_dict(partial, strict=False).missing_keys == ["scale"]
    with pytest.raises(RuntimeError, match="Unexpected key"):
        Learned().load_state_dict({**saved.state_dict(), "inner.history.extra": torch.ones(1)})


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("at", [0, 2, 7])
def test_a_non_finite_step_does_not_poison_the_state(kind, at):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, at)
    broken = x[ROWS].clone()
    broken[3] = torch.nan
    criterion(model(broken), y[ROWS], inputs=broken, index=ROWS)
    criterion(model(x[ROWS]) * torch.inf, y[ROWS], inputs=x[ROWS], index=ROWS)
    assert train(model, criterion, x, y, 20, batch=128).isfinite().all()
    assert all(value.isfinite().all() for value in criterion.state_dict().values())


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_form_of_trusted_set_gives_the_same_run(kind):
    x, y, trusted = noisy_blobs()
    padded = TensorDataset(*(torch.cat([column, column * 0]) for column in trusted.tensors))
    runs, types = [], [torch.as_tensor, int, np.uint8, np.array, np.int64]
    for form in (
        trusted,
        list(trusted),
        [(row, *(types[i % 5](int(label)) for label in labels)) for i, (row, *labels) in enumerate(trusted)],
        [{"input": row, "labels": types[i % 5](int(a)), "given": b} for i, (row, a, b) in enumerate(trusted)],
        [(row.double().numpy(), int(true), int(given)) for row, true, given in trusted],
        [{"input": row.tolist(), "label": int(true), "given": int(given), "text": "a"} for row, true, given in trusted],
        DataLoader(trusted, 500, shuffle=True, drop_last=True, num_workers=1),
        DataLoader(padded, 8, sampler=SubsetRandomSampler(range(96))),
        Subset(padded, range(96)),
        DataLoader(Stream(trusted), 8),
    ):
        model = mlp()
        runs.append(train(model, build(kind, model, form, y), x, y, 8))
        torch.testing.assert_close(runs[0], runs[-1])


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copied_pair_trains_as_the_original_does(kind, clone):
    model, criterion, x, y = setup(kind, stochastic())
    train(model, criterion, x, y, 4)
    runs = []
    for pair in (clone((model, criterion)), (model, criterion)):
        torch.manual_seed(1)
        runs.append(train(*pair, x, y, 9, start=4))
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("kind", META)
def test_no_hook_or_reference_is_left_on_the_model(kind):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 8)
    assert not any(module._forward_hooks for module in model.modules())
    gone = weakref.ref(criterion)
    del criterion
    gc.collect()
    assert gone() is None


def test_only_as_published_needs_higher():
    code = "import sys; sys.modules['higher'] = None; from labelnoise_toolkit import MetaLabelNet, SoftLabelBank"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_trained_model_loads_without_the_toolkit(tmp_path):
    model, criterion, x, y = setup("bank")
    train(model, criterion, x, y, 4)
    torch.save((model, x, model(x)), tmp_path / "model.pt")
    code = (
        "import sys, torch; sys.modules['labelnoise_toolkit'] = None;"
        "m, x, z = torch.load('model.pt', weights_only=False); assert torch.allclose(m(x), z, atol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32])
def test_narrow_integers_give_the_same_run(kind, dtype):
    model, (x, y, trusted) = mlp(), noisy_blobs()
    rows, *labels = trusted.tensors
    inner = opened(build(kind, model, TensorDataset(rows, *(column.to(dtype) for column in labels)), y.to(dtype)))

    def criterion(logits, target, inputs, index):
        return inner(logits, target.to(dtype), inputs=inputs, index=index.to(dtype))

    assert torch.equal(train(model, criterion, x, y, 5), train(*setup(kind), 5))


def test_narrow_targets_do_not_wrap_around_many_classes():
    logits, target = torch.randn(2, 300), torch.tensor([156, 255])  # as a byte, -100 is 156
    torch.testing.assert_close(lt.SCE(1, 0)(logits, target.to(torch.uint8)), plain(logits, target))


@pytest.mark.parametrize("kind", ["gce", "sce", "bootstrap", "elr", *META])
def test_no_tensor_grows_with_the_square_of_the_classes(kind):
    classes, (x, y, trusted) = 6000, noisy_blobs(32, 16)
    model = mlp(classes=classes, hidden=4)

    class Largest(TorchDispatchMode):
        entries = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as largest:
        train(model, build(kind, model, trusted, y, 0), x, y, 1)
    assert classes <= largest.entries < classes**2


@pytest.mark.parametrize("kind", DEFAULTS)
def test_lazy_layers_train_as_sized_ones_do(kind):
    norms = nn.LazyBatchNorm1d(), nn.BatchNorm1d(20)
    assert torch.equal(*(train(*setup(kind, nn.Sequential(norm, mlp())), 6) for norm in norms))
