"""The suspects table and the plots."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch

import labelnoise_toolkit as lt

PROBS = np.array([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.3, 0.6, 0.1], [0.5, 0.3, 0.2]])
NAMES = ["$\\bad{$", "=SUM(A1)", 'a, "b"\nc']


@pytest.mark.parametrize("hold", [np.array, torch.tensor, pd.DataFrame, np.ndarray.tolist])
def test_rows_are_ranked_by_doubt_and_unlabelled_ones_left_out(hold):
    table = pd.DataFrame(lt.rank_suspects(hold(PROBS), hold(np.array([0, 1, -100, 1]))))
    expected = {"index": [1, 3, 0], "given": [1, 1, 0], "suggested": [2, 0, 0], "confidence": [0.9, 0.7, 0.3]}
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected))


def test_labels_stay_text_in_a_csv(tmp_path):
    lt.rank_suspects(PROBS, [NAMES[c] for c in (0, 1, 2, 1)], classes=NAMES).to_csv(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        assert {row["given"] for row in csv.DictReader(file)} == {NAMES[0], "'" + NAMES[1], NAMES[2]}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_way_of_splitting_the_csv_makes_a_formula(delimiter, tmp_path):
    names = ["a;=1+1", "b\t@c", "d\n-1+1"]
    lt.rank_suspects(PROBS, [names[c] for c in (0, 1, 2, 1)], classes=names).to_csv(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert len(cells) > 4 and not any(cell.startswith(("=", "@", "-")) for cell in cells)


def test_rows_to_verify_cover_every_cluster():
    site = np.repeat(np.arange(4), [200, 50, 5, 5])
    points = np.eye(4)[site] + 0.01 * np.random.default_rng(0).normal(size=(260, 4))
    assert site[lt.rows_to_verify(points, 4, random_state=0)].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="260 rows"):
        lt.rows_to_verify(points, 300)


def test_logits_are_refused():
    with pytest.raises(ValueError, match="softmax"):
        lt.rank_suspects(np.log(PROBS), [0, 1, 2, 1])


@pytest.fixture
def plots():
    pytest.importorskip("matplotlib").use("Agg")
    from labelnoise_toolkit import plots

    yield plots
    plots.plt.close("all")


def test_the_heat_map_shows_both_matrices(plots):
    estimate, true = lt.pair_flip_matrix(3, 0.3), lt.uniform_matrix(3, 0.3)
    figure = plots.plot_transition(estimate, true, classes=NAMES)
    figure.canvas.draw()
    np.testing.assert_allclose([ax.images[0].get_array() for ax in figure.axes[:2]], [estimate, true])


@pytest.mark.parametrize("shape", [(6, 6), (1, 6, 6), (3, 6, 6), (6, 6, 3)])
def test_the_galleries_show_the_right_rows(plots, shape):
    images, labels = torch.randn(4, *shape), [NAMES[c] for c in (0, 1, 2, 0)]
    figure = plots.plot_suspects(lt.rank_suspects(PROBS, labels, classes=NAMES)[2:], images)
    figure.canvas.draw()
    assert [ax.get_title()[:2] for ax in figure.axes] == ["#3", "#0"]
    noiser = lt.FeatureDependentNoiser(0.25, classes=NAMES)
    noiser.corrupt(labels, probs=PROBS)
    figure = plots.plot_ambiguity(noiser, torch.utils.data.TensorDataset(images), count=1)
    figure.canvas.draw()
    assert ["flipped" in ax.get_title() for ax in figure.axes] == [False, True]


def test_the_summary_is_drawn_with_its_own_figures(plots):
    summary = lt.rank_suspects(PROBS, [NAMES[c] for c in (0, 1, 2, 1)], classes=NAMES).summary()
    figure = summary.plot()
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[0].containers[0]] == pytest.approx([0.9, 0.8, 0.3])


def test_drift_is_the_mean_change(plots):
    ax = plots.plot_label_drift([np.eye(2), np.eye(2), np.full((2, 2), 0.5)], label="bank")
    assert ax.lines[0].get_ydata().tolist() == [0, 1]
