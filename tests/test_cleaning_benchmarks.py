"""The cleaning benchmarks, on blobs whose answers are known."""

import pytest
import torch
from torch.nn import functional as F

import labelnoise_toolkit as lt

for needed in ("cleanlab", "PIL", "filelock"):
    pytest.importorskip(needed)

from benchmarks.cleaning import ranking, validation, votes  # noqa: E402
from benchmarks.cleaning.__main__ import main  # noqa: E402
from benchmarks.datasets.task import Rows, Task  # noqa: E402


@pytest.fixture
def task(monkeypatch):
    true = torch.arange(1500) % 3
    x = 4 * F.one_hot(true, 8) + torch.randn(1500, 8, generator=torch.Generator().manual_seed(0))
    rows = Rows(x, true, lt.UniformNoiser(0.2, 0).corrupt(true))
    made = Task(3, Rows(x, rows.given)[:900], rows[900:1200], rows[1200:], true[:900])
    for module in ranking, validation, votes:
        monkeypatch.setattr(module, "load", lambda *_: made)
    yield made
    torch.set_flush_denormal(False)


def printed(capsys, table, name):
    main([table, "--only", name, "--seeds", "1"])
    headings, cells = (line.strip("| ").split(" | ")[1:] for line in capsys.readouterr().out.splitlines())
    return dict(zip(headings, map(float, cells), strict=True))


@pytest.mark.parametrize("table", ["probabilities", "bank"])
def test_plain_noise_is_counted_and_ranked_first(table, task, capsys):
    for heading, figure in printed(capsys, table, "uniform40").items():
        assert figure > 90 if heading.startswith("Precision") else figure == pytest.approx(20, abs=6), heading


def test_noisy_validation_is_off_by_the_noise_rate_and_the_corrections_are_not(task, capsys):
    figures = printed(capsys, "validation", "uniform40")
    assert figures["Error: noisy"] > 15 and max(figures["Error: `T`"], figures["Error: verified"]) < 5


@pytest.mark.parametrize("way", ["dawid-skene", "cleanlab", "votes"])
def test_one_careful_annotator_outweighs_two_careless_ones(way, task, capsys, monkeypatch):
    cast = {f"random_label{n + 1}": lt.UniformNoiser(r, n).corrupt(task.truth) for n, r in enumerate([0.02, 0.4, 0.4])}
    monkeypatch.setattr(votes.sources, "cifar10n", lambda _, name: cast[name])
    majority, weighed = (printed(capsys, "votes", name)["Labels right"] for name in ("majority", way))
    assert weighed > majority + 4


def test_the_classifier_table_needs_no_download_for_scikit_learns_data(task, capsys):
    figures = printed(capsys, "classifier", "wine")
    assert 10 < figures.pop("Wrong") < 35 and min(figures.values()) > 80
