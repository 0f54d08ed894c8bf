"""Today's saved state: damaged, and through other libraries' formats."""

import io

import pytest
import torch
from support import ALL, T3, assert_same, mlp, setup, snapshot, train
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import labelnoise_toolkit as lt

KINDS = [*ALL, "published revision"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def holder(kind, steps=0, model=None):
    model, criterion, x, y = setup(kind.replace("published revision", "gce"), model)
    if kind == "published revision":
        criterion = lt.TRevision.as_published(T3.T.contiguous().T)  # stored by columns
    train(model, criterion, x, y, steps)
    return nn.ModuleDict({"model": model, "criterion": criterion})


def damaged(value):
    yield value[None]
    if value.dim() and len(value) > 1:
        yield value[1:]
    if value.is_floating_point() and value.numel():
        for bad in torch.nan, torch.inf:
            yield value.flatten().index_fill(0, torch.tensor([value.numel() - 1]), bad).view_as(value)


@pytest.mark.parametrize("kind", KINDS)
def test_any_entry_with_another_shape_or_a_nan_is_refused_and_changes_nothing(kind):
    state, fresh = snapshot(holder(kind, 5).criterion), holder(kind).criterion
    before = snapshot(fresh)
    for key in state.keys() - {"layout"}:
        for value in damaged(state[key]):
            with pytest.raises(ValueError, match=r"The (state|saved)"):
                fresh.load_state_dict({**state, key: value})
        with pytest.raises(ValueError, match=r"missing|not a criterion"):
            fresh.load_state_dict({other: value for other, value in state.items() if other != key})
    assert_same(before, fresh.state_dict())


@pytest.mark.parametrize("kind", ["forward", "bank", "net"])
@pytest.mark.parametrize("whole", [False, True])
def test_state_cast_to_half_precision_is_refused(kind, whole):
    criterion = holder(kind, 5).criterion
    state = {key: v.half() if whole or v.is_floating_point() else v for key, v in criterion.state_dict().items()}
    with pytest.raises(ValueError, match="cast"):
        criterion.load_state_dict(state)


@pytest.mark.parametrize("kind", KINDS)
def test_state_saved_just_after_a_non_finite_step_loads(kind):
    (model, criterion), (x, y) = holder(kind, 3).values(), setup("gce")[2:]
    criterion(model(x) * torch.nan, y, inputs=x, index=torch.arange(len(y)))
    fresh = holder(kind).criterion
    fresh.load_state_dict(criterion.state_dict())
    assert_same(fresh.state_dict(), criterion.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 5])
def test_safetensors(kind, steps, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = holder(kind, steps)
    safetensors.save_file(saved.state_dict(), tmp_path / "dict")
    safetensors.save_model(saved, tmp_path / "module")
    for name in "dict", "module":
        fresh = holder(kind)
        safetensors.load_model(fresh, tmp_path / name)
        assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("saved_at", "loaded_at"), [(5, 0), (0, 3)])
def test_torch_distributed_checkpoint(kind, saved_at, loaded_at, tmp_path):
    saved, other = holder(kind, saved_at), holder(kind, loaded_at)
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = get_model_state_dict(other)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(other, state)
    assert_same(other.state_dict(), saved.state_dict())


@pytest.mark.parametrize("save", [dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result()])
def test_torch_distributed_checkpoint_of_a_model_with_wrapped_layers(save, tmp_path):
    def model():
        layers = mlp()
        layers[2] = checkpoint_wrapper(layers[2])
        return layers

    saved, fresh = holder("net", 5, model()), holder("net", 0, model())
    save({"all": get_model_state_dict(saved)}, checkpoint_id=tmp_path)
    dcp.load({"all": fresh}, checkpoint_id=tmp_path)
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_file_holds_plain_tensors():
    file = io.BytesIO()
    torch.save(holder("bank", 5).state_dict(), file)
    assert {type(value) for value in torch.load(io.BytesIO(file.getvalue()), weights_only=True).values()} == {
        torch.Tensor
    }


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0] * 19 + [-torch.inf]))

    def forward(self, x):
        return x * self.mask.exp()


def test_a_mask_of_infinities_spoils_neither_the_teacher_nor_its_saved_state():
    saved, fresh = (holder("net", steps, nn.Sequential(Masked(), mlp())) for steps in (9, 0))
    fresh.load_state_dict(saved.state_dict())
    assert fresh.criterion.method.teacher.read(setup("gce")[2]).logits.isfinite().all()
