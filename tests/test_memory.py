"""What the default method averages and keeps, and when it refits, against float64 oracles."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, mlp, normal
from torch import nn

from labelnoise_toolkit._rows import Storage
from labelnoise_toolkit.meta.features import FeatureReader
from labelnoise_toolkit.meta.teacher import Teacher
from labelnoise_toolkit.meta.values import Clock
from labelnoise_toolkit.relabel.memory import Centre, Recent, RowAverage, Window
from labelnoise_toolkit.relabel.schedule import Schedule


def test_a_rows_average_weighs_each_visit_by_its_span_of_steps_cubed():
    table, visits, steps = RowAverage(Storage(5), 0.25), normal(3, 2, 4), torch.tensor([0, 10, 25, 30]).double()
    for scores, step in zip(visits, steps[1:]):
        found = table.observe(torch.tensor([3, 3]), scores, int(step) - 1)  # a repeated row counts as its mean
    torch.testing.assert_close(found[0], (steps**3).diff() / 30**3 @ visits.mean(1))
    assert not table.values[[0, 1, 2, 4]].any()


def test_the_teacher_is_the_same_average_of_the_weights_and_runs_on_it():
    model = mlp().insert(1, nn.BatchNorm1d(32)).double()
    model[0].requires_grad_(False)
    teacher, x, states, steps = Teacher(FeatureReader(model, None)), blobs(9)[0].double(), [], [0, 1, 5, 20]
    for step in steps[1:]:
        model(x * step), nn.init.normal_(model[-1].weight)
        states.append(copy.deepcopy(model.state_dict()))
        teacher.follow(step - 1, 0.25)
    twin, shares = copy.deepcopy(model).eval(), np.diff(np.array(steps) ** 3) / 20**3
    twin.load_state_dict({key: sum(share * state[key] for share, state in zip(shares, states)) for key in states[0]})
    torch.testing.assert_close(teacher.read(x).logits, twin(x))
    assert "0.weight" not in teacher.weights
    assert_same(states[-1], model.state_dict())


def test_centring_removes_a_sudden_swing_and_keeps_a_lasting_bias():
    centre, scores, swing = Centre(0.25), normal(2560, 3) + torch.tensor([0, -5, 0]), torch.tensor([2.0, 0, 0])
    even, sorted_by_class = torch.full_like(scores, 1 / 3), torch.eye(3).double()[[0] * 2560]
    torch.testing.assert_close(centre.observe(scores, even, len(scores), 0), scores)
    torch.testing.assert_close(
        copy.deepcopy(centre).observe(scores + swing, sorted_by_class, len(scores), 999), scores + swing
    )
    recent, lagged = 1 - math.exp(-10), 1 - (999 / 1000) ** 3
    torch.testing.assert_close(
        centre.observe(scores + swing, even, len(scores), 999), scores + (1 - recent + lagged) * swing.double()
    )


@given(st.lists(st.integers(1, 6000), min_size=1, max_size=5))
def test_the_window_holds_aligned_rows_of_the_latest_batch(sizes):
    window, start = Window(), 0
    for size in sizes:
        rows, start = torch.arange(start, start + size), start + size
        window.add(Recent(rows[:, None].double(), rows, rows % 2 == 0))
    model, labels, trained = window.read()
    assert torch.equal(model[:, 0].long(), labels) and torch.equal(trained, labels % 2 == 0)
    assert len(labels.unique()) == len(labels) <= 4096 and (labels >= start - size).sum() >= min(size, 2048)


def test_refits_grow_apart_up_to_a_period_and_one_ends_the_warm_up():
    schedule = Schedule(6400, 512)
    due = [step + 1 for step in range(400) if schedule.is_refit_due(64, Clock(step, 99))]
    assert due == [1, 4, 16, 64, 100, 228, 356]
    assert sum(schedule.is_teacher_due(Clock(step, 99)) for step in range(399)) == pytest.approx(100, abs=1)
