"""What an accelerator needs, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch
from support import ALL, T3, assert_same, build, noisy_blobs, setup, snapshot, train
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import labelnoise_toolkit as lt
from labelnoise_toolkit import _batch, _criterion
from labelnoise_toolkit._models import private_rng
from labelnoise_toolkit.relabel.gaussian_process import GaussianProcess

ROWS = torch.arange(32)
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)


@pytest.fixture
def unread(monkeypatch):
    """Treat every tensor as one whose values would have to be waited for."""
    for module in _batch, _criterion:
        monkeypatch.setattr(module, "on_host", lambda tensor: False)


def past_the_first_checks(kind):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 5)
    return model, criterion, x, y


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("label", [-1, 3])
def test_a_bad_label_on_an_unchecked_call_counts_as_none_and_is_reported(kind, label, unread):
    losses = []
    for value in -100, label:
        model, criterion, x, y = past_the_first_checks(kind)
        target = y[ROWS].index_fill(0, torch.tensor([7]), value)
        losses.append(criterion(model(x[ROWS]), target, inputs=x[ROWS], index=ROWS))
        assert target[7] == value
    torch.testing.assert_close(*losses)
    with pytest.raises(ValueError, match="recent call, target held a label out of range"):
        criterion.metrics()
    assert criterion.metrics()["step"] == 6


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("elr", {"index": ROWS - 1}, "index was out of range"),
        ("elr", {"sample_weight": ROWS - 0.5}, "negative"),
        ("bank", {"index": ROWS + 225}, "index was out of range"),
        ("bank", {"index": ROWS + 1}, "disagreed"),
    ],
)
def test_other_bad_values_on_an_unchecked_call_stop_training_at_the_next_check(kind, change, message, unread):
    model, criterion, x, y = past_the_first_checks(kind)
    assert criterion(model(x[ROWS]), y[ROWS], **{"inputs": x[ROWS], "index": ROWS, **change}).isfinite()
    with pytest.raises(ValueError, match=message):
        train(model, criterion, x, y, 128)
    assert criterion.step == 128


@pytest.mark.parametrize("kind", ALL)
def test_unchecked_calls_train_as_checked_ones_do(kind, request):
    checked = train(*setup(kind), 9)
    request.getfixturevalue("unread")
    assert torch.equal(train(*setup(kind), 9), checked)


def test_validation_does_not_use_up_the_checks_of_the_first_training_calls(unread):
    criterion, logits = lt.GCE(), torch.zeros(1, 3)
    with torch.no_grad():
        for _ in range(9):
            criterion(logits, torch.tensor([0]))
    with pytest.raises(ValueError, match="holds the label -1"):
        criterion(logits, torch.tensor([-1]))


@pytest.mark.parametrize("make", [lt.ForwardCorrection, lt.ImportanceReweight, lt.TRevision, lt.TRevision.as_published])
def test_a_matrix_sends_no_float64_to_a_device(make):
    criterion = make(T3)
    criterion(torch.zeros(2, 3), torch.tensor([0, 1]))
    state = criterion.to("meta").state_dict()
    assert all(value.is_cpu for value in state.values() if value.dtype == torch.float64)
    columns = criterion._log_columns(torch.tensor([0], device="meta"), torch.zeros(1, 3, device="meta"))
    assert columns.is_meta and columns.dtype == torch.float32


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("device", ["cpu", ACCELERATOR] if ACCELERATOR else ["cpu"])
def test_training_goes_on_after_loading_and_validating_under_inference_mode(kind, device):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 5)
    resumed = build(kind, model, noisy_blobs()[2], y)
    model, x, y = model.to(device), x.to(device), y.to(device)
    with torch.inference_mode():
        resumed.load_state_dict(snapshot(criterion))
        resumed(model(x), y)
    still = torch.optim.SGD(model.parameters(), 0)
    runs = [train(model, each, x, y, 15, 256, still, start=5) for each in (criterion, resumed)]
    torch.testing.assert_close(*runs)


class CudaGenerator:
    """As torch's: seeding it, which setting its state does too, has cuDNN rebuild its dropout state."""

    def __init__(self, state):
        self.state, self.reseeded = state, False

    def manual_seed(self, seed):
        self.state.seed, self.reseeded = seed, True
        return self

    def clone_state(self):
        return CudaGenerator(SimpleNamespace(seed=self.state.seed))

    def graphsafe_get_state(self):
        return CudaGenerator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


def test_private_draws_restore_each_devices_generator_and_never_reseed_cudas(monkeypatch):
    cuda, mps = CudaGenerator(SimpleNamespace(seed=1)), torch.Generator().manual_seed(2)
    monkeypatch.setattr(torch.cuda, "default_generators", (cuda,))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", mps.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", mps.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", mps.set_state)
    before = {"cpu": torch.get_rng_state(), "mps": mps.get_state()}
    with private_rng(7):
        assert cuda.state.seed == mps.initial_seed() == torch.initial_seed() == 7
    assert cuda.state.seed == 1 and not cuda.reseeded
    assert_same(before, {"cpu": torch.get_rng_state(), "mps": mps.get_state()})


class TF32(TorchDispatchMode):
    """Matrix products keep 10 bits of each factor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            args = *args[:-2], *((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[-2:])
        return operator(*args, **kwargs or {})


def test_tf32_does_not_blur_nearly_parallel_features():
    torch.manual_seed(0)
    true = F.one_hot(torch.arange(260) % 3).float()
    features = 100 + true @ torch.randn(3, 64) + torch.randn(260, 64)

    def predict():
        process = GaussianProcess(lt.RelabelConfig())
        process.fit([features[:200]], true[:200], true[:200])
        return process.predict([features[200:]], true[200:])

    exact = predict()
    with TF32():
        rounded = predict()
    assert not torch.equal(exact.shared, rounded.shared) and exact.shared.abs().mean() > 0.5
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.03)
