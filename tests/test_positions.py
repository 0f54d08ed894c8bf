"""Tokens and pixels: every layout against torch's own loss, and the default method on them."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import strategies as st
from support import ALL, assert_same, blobs, build, mlp, noisy_blobs, opened, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt
from benchmarks.positions.tokens import entities
from labelnoise_toolkit._positions import Positions, spread_sample
from labelnoise_toolkit.relabel.memorisation import Memorisation

TAKERS = ["forward", "reweight", "revision", "gce", "sce", "bootstrap", "net"]
LENGTH = 6


def sentences(rows, seed=0, spread=1.0):
    x, true = blobs(rows * LENGTH, seed=seed, spread=spread)
    padding = torch.arange(LENGTH) > (torch.arange(rows) % LENGTH)[:, None]
    return x.view(rows, LENGTH, -1), true.view(rows, LENGTH).masked_fill(padding, -100)


def corrupt(true, rate=0.3):
    return lt.UniformNoiser(rate, 0).corrupt(true.flatten()).view(true.shape)


def tagged(rows=320, trusted=96, **options):
    x, true = sentences(rows + trusted, **options)
    given = corrupt(true)
    return x[:rows], given[:rows], TensorDataset(x[rows:], true[rows:], given[rows:])


def tagger(hidden=32):
    return mlp(hidden=hidden)


def masks(shape, classes=3):
    rng = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, shape, generator=rng).masked_fill(torch.rand(shape, generator=rng) < 0.3, -100)
    return torch.randn(shape[0], classes, *shape[1:], generator=rng, dtype=torch.float64), labels


@pytest.mark.parametrize("shape", [(4, 5), (4, 1), (2, 4, 5), (2, 4, 2, 5)])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_without_correction_the_loss_and_its_gradient_are_torchs(shape, last, reduction):
    (logits, labels), weight = masks(shape), torch.tensor([1, 2, 0.5], dtype=torch.float64)
    options = {"reduction": reduction, "weight": weight, "label_smoothing": 0.1}
    expected = F.cross_entropy(logits.requires_grad_(), labels, **options)
    for criterion in lt.ForwardCorrection(np.eye(3), **options), lt.MetaLabelNet(mlp(), None, **options).eval():
        loss = criterion(logits.movedim(1, -1) if last else logits, labels)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(*(torch.autograd.grad(v.sum(), logits, retain_graph=True) for v in (loss, expected)))


@pytest.mark.parametrize("kind", TAKERS[:-1])
@pytest.mark.parametrize("weight_shape", [(2,), (2, 4, 5)])
def test_a_position_counts_as_a_row_would(kind, weight_shape):
    (logits, labels), weight = masks((2, 4, 5)), torch.rand(weight_shape, dtype=torch.float64)
    rows, flat = logits.movedim(1, -1).flatten(0, 2), weight.view(2, -1).expand(2, 20).flatten()
    expected = build(kind, None, None, None)(rows, labels.flatten(), sample_weight=flat)
    torch.testing.assert_close(build(kind, None, None, None)(logits, labels, sample_weight=weight), expected)


@pytest.mark.parametrize("target_shape", [(2, 1, 4, 5), (2, 4, 5)])
def test_one_logit_a_pixel_is_binary_cross_entropy(target_shape):
    logits, target = torch.randn(2, 1, 4, 5, dtype=torch.float64), (torch.rand(target_shape) < 0.5).double()
    expected = F.binary_cross_entropy_with_logits(logits.flatten(), target.flatten())
    torch.testing.assert_close(lt.ForwardCorrection(np.eye(2))(logits, target), expected)


@pytest.mark.parametrize("last", [False, True])
def test_a_batch_as_long_as_there_are_classes_is_read_as_the_earlier_ones(last):
    criterion = lt.ForwardCorrection(np.eye(3))
    for length in 5, 3:
        logits, labels = masks((4, length))
        loss = criterion(logits.mT.contiguous() if last else logits, labels)
        torch.testing.assert_close(loss, F.cross_entropy(logits, labels))
    with pytest.warns(UserWarning, match="as many positions as classes"):
        lt.GCE()(logits, labels)


def test_a_batch_of_padding_has_no_loss():
    x, given, trusted = tagged()
    model = tagger()
    loss = lt.MetaLabelNet(model, trusted)(model(x), torch.full_like(given, -100), inputs=x)
    assert loss == 0 and loss.requires_grad


@pytest.mark.parametrize("kind", sorted(set(ALL) - set(TAKERS)))
def test_criteria_that_cannot_take_positions_say_which_can(kind):
    (x, given, _), (_, labels, trusted), model = tagged(), noisy_blobs(), tagger()
    with pytest.raises(ValueError, match="use MetaLabelNet with its default steering"):
        build(kind, model, trusted, labels)(model(x[:8]), given[:8], inputs=x[:8], index=torch.arange(8))


def test_bad_input_is_refused():
    (x, given, trusted), model = tagged(), tagger()
    for labels in given[:, :4], F.one_hot(given.clamp(min=0)).float():
        with pytest.raises(ValueError, match="do not fit labels"):
            lt.GCE()(model(x), labels)
    with pytest.raises(ValueError, match="out of range"):
        lt.GCE()(model(x), given.abs())
    with pytest.raises(ValueError, match="default steering"):
        lt.MetaLabelNet(model, trusted, steering="lookahead")
    with pytest.raises(ValueError, match="same form"):
        lt.MetaLabelNet(model, noisy_blobs()[2])(model(x), given, inputs=x)
    criterion = lt.MetaLabelNet(model, None)
    targets = criterion.targets(model(x), given, inputs=x)
    for misuse, remedy in [
        (lambda: criterion.verify([0], [1]), "correct them in the data"),
        (lambda: targets.mix(torch.eye(len(x))), "cut and paste"),
        (lambda: criterion.soft_labels(x), "Pass them all as given"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            misuse()


@for_all(st.integers(0, 3000), st.integers(1, 200), st.integers(0, 10**7))
def test_a_spread_sample_has_one_number_from_each_run(total, most, seed):
    sample, count = spread_sample(total, most, seed).tolist(), min(total, most)
    assert len(sample) == count
    assert all(k * total // count <= number < (k + 1) * total // count for k, number in enumerate(sample))


def test_positions_are_held_out_by_whole_examples():
    part, keys = Memorisation(0.05), torch.arange(2000)
    trained = part.is_trained(part.slots_at(keys, Positions.labelled(torch.zeros(2000, 7)))).view(2000, 7)
    assert torch.equal(trained, part.is_trained(part.slots(keys))[:, None].expand(-1, 7))
    assert 80 < (~trained[:, 0]).sum() < 100


def test_the_target_is_the_posterior_of_each_position():
    (x, given, _), model, T = tagged(), tagger(), lt.uniform_matrix(3, 0.3)
    criterion = opened(lt.MetaLabelNet(model, None, transition=T))
    train(model, criterion, x, given, 12)
    x, given, method = x[:32], given[:32], criterion.method
    targets = criterion.targets(model(x), given, inputs=x, index=torch.arange(32))
    marks, (recent, lagged) = F.one_hot(given[given >= 0]).double(), (method.centre.recent, method.centre.lagged)
    scores = method.teacher.read(x).logits[given >= 0].double().log_softmax(1) - (recent - lagged)[0]
    prior = method.pool.weights[0] * (scores - method.memorisation.boost * marks + method.pool.offsets)
    posterior = F.normalize(prior.softmax(1) * (marks @ torch.tensor(T).T), p=1)
    torch.testing.assert_close(targets.probs, marks.lerp(posterior, method.gate.value.item()).float())
    torch.testing.assert_close(criterion.soft_labels(x, given)[given >= 0], posterior.float())


@pytest.mark.parametrize("with_trusted", [False, True])
def test_padding_and_layout_change_nothing_and_a_run_resumes(with_trusted):
    def run(change=lambda x, y: (x, y), transposed=False, pause=None):
        (x, given, trusted), model = tagged(), tagger()
        x, given = change(x, given)
        criterion = opened(lt.MetaLabelNet(model, trusted if with_trusted else None))
        if pause:
            train(model, criterion, x, given, pause)
            state, criterion = snapshot(criterion), lt.MetaLabelNet(model, trusted if with_trusted else None)
            criterion.load_state_dict(state)
        call = (lambda z, *rest, **options: criterion(z.mT, *rest, **options)) if transposed else criterion
        train(model, call, x, given, 20, start=pause or 0)
        return model.state_dict()

    expected = run()
    assert_same(run(pause=7), expected)
    assert_same(run(transposed=True), expected, 1e-5)
    assert_same(run(lambda x, y: (F.pad(x, (0, 0, 0, 2)), F.pad(y, (0, 2), value=-100))), expected, 1e-4)


@pytest.mark.parametrize("with_trusted", [False, True])
def test_noisy_tags_are_corrected_and_listed_by_position(with_trusted):
    (x, given, trusted), (test_x, test), scores = tagged(800, spread=1.5), sentences(1000, 1, 1.5), []
    for ours in False, True:
        model = tagger(128)
        criterion = lt.MetaLabelNet(model, trusted if with_trusted else None).train(ours)
        train(model, criterion, x, given, 500, optimizer=torch.optim.Adam(model.parameters(), 3e-3))
        scores.append((model(test_x).argmax(2) == test)[test >= 0].float().mean())
    assert scores[1] > scores[0] + 0.08
    suspects, true = criterion.suspects(TensorDataset(x, given)), sentences(896, spread=1.5)[1]
    assert (
        len(suspects) == (given >= 0).sum()
        and (given[suspects.index, suspects.position] == torch.tensor(suspects.given)).all()
    )
    top = criterion.suspects(DataLoader(TensorDataset(x, given), 16), most_positions=100)
    assert top.confidence == pytest.approx(suspects.confidence[:100], abs=1e-5)
    assert (true[top.index, top.position].numpy() == top.suggested).mean() > 0.9


def test_pixels_take_bounded_state_and_are_listed_by_both_axes(tmp_path):
    sizes = []
    for side in 8, 64:
        x, model = torch.randn(80, 2, side, side), nn.Conv2d(2, 3, 3, padding=1)
        labels = (x > 0).sum(1)
        criterion = lt.MetaLabelNet(model, TensorDataset(x, labels, labels))
        train(model, criterion, x, labels, 5, batch=4)
        sizes.append(sum(value.numel() for value in criterion.state_dict().values()))
    assert sizes[0] == sizes[1]
    suspects = criterion.suspects(TensorDataset(x, labels), classes=list("abc"), most_positions=50)
    first, frame = next(iter(suspects[3])), pd.DataFrame(suspects)
    assert first.given == "abc"[labels[first.index][first.position]] and frame["position"][3] == first.position
    suspects.to_csv(tmp_path / "pixels.csv")
    assert list(pd.read_csv(tmp_path / "pixels.csv")) == list(frame) and str(first.position) in repr(suspects)


def test_hugging_faces_trainer_tags_tokens_and_evaluates_with_their_own_loss(tmp_path):
    transformers = pytest.importorskip("transformers")
    from labelnoise_toolkit.integrations.transformers import NoisyLabelTrainer

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=20, num_labels=3, **sizes))
    ids = torch.randint(20, (160, LENGTH))
    labels = (ids % 3).index_fill(1, torch.tensor([0]), -100)
    rows = [{"input_ids": a.tolist(), "labels": b.tolist()} for a, b in zip(ids, labels)]
    criterion = lt.MetaLabelNet(model, rows[:80])
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.01, num_train_epochs=2, **quiet)
    trainer = NoisyLabelTrainer(model, arguments, train_dataset=lt.IndexedDataset(rows), criterion=criterion)
    trainer.train()
    loss = trainer.evaluate(rows)["eval_loss"]
    assert criterion.step == 40 and loss < 0.3
    assert loss == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-4)


def test_the_benchmark_finds_entities_as_conll_does():
    assert entities([1, 2, 0, 2, 2, 1, 4, 3]) == {(0, 2, 1), (3, 5, 1), (5, 6, 1), (6, 7, 2), (7, 8, 2)}
