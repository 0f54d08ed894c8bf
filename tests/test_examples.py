"""The examples on tiny generated data in the official layouts, and the code in the docs."""

import gzip
import hashlib
import re
import runpy
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import mlp, noisy_blobs

from examples import sources

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    labels = (np.arange(1300) % 10).astype(np.uint8)
    pixels = (20 * labels[:, None] + rng.integers(40, size=(1300, 3072))).astype(np.uint8)
    for part, rows in ("train", 1300), ("t10k", 50):
        (root / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels[:rows, :784].tobytes(), 1))
        (root / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels[:rows].tobytes()))
    (root / "cifar-10-batches-bin").mkdir()
    records = np.split(np.hstack([labels[:, None], pixels]), 5)
    for name, rows in zip([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], [*records, records[0]]):
        rows.tofile(root / "cifar-10-batches-bin" / f"{name}.bin")
    torch.save({"worse_label": np.roll(labels, 1).astype(np.int64)}, root / "CIFAR-10_human.pt")
    return root


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return [float(number) for number in re.findall(r"([\d.]+)% (?:test|wrong)", capsys.readouterr().out)]


def test_the_quickstart_beats_plain_training(monkeypatch, capsys):
    plain, ours = run("quickstart", monkeypatch, capsys)
    assert ours > plain + 10


@pytest.mark.filterwarnings("ignore::labelnoise_toolkit.TransitionWarning")
@pytest.mark.parametrize(
    ("name", "lines"),
    [("fashion_mnist", 2), ("cifar10n", 2), ("unknown_noise", 3), ("unlabelled", 2), ("inject_noise", 5)],
)
def test_an_example_runs(name, lines, folder, monkeypatch, capsys):
    assert (
        len(run(name, monkeypatch, capsys, folder, "--rows", 520 if name == "unlabelled" else 260, "--epochs", 2))
        == lines
    )


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_the_text_example_reads_a_table_with_gaps(tmp_path, monkeypatch, capsys):
    transformers, pd = pytest.importorskip("transformers"), pytest.importorskip("pandas")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ant", "bee"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    true, rows = np.arange(400) % 2, np.arange(400)
    table = {"text": np.array(words[5:])[true], "noisy_label": true ^ (rows % 5 == 0)}
    table |= {"clean_label": np.where(rows < 100, true, np.nan), "split": np.where(rows < 40, "test", "train")}
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    arguments = tmp_path / "table.csv", "--model", tmp_path, "--epochs", 10
    assert run("text_trainer", monkeypatch, capsys, *arguments) == [100]


def test_the_cleaning_example_waits_for_answers_and_then_uses_them(tmp_path, monkeypatch, capsys):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    monkeypatch.setattr("labelnoise_toolkit._members._LEAST_STEPS", 20)
    true, names = rng.integers(2, size=400), np.array(["ant", "bee"])
    table = pd.DataFrame({"text": [f"{name} w{row % 50}" for row, name in enumerate(names[true])]})
    table = table.assign(noisy_label=names[true ^ (rng.random(400) < 0.2)], clean_label=names[true])
    table.assign(split=np.where(table.index < 50, "test", "train")).to_csv(tmp_path / "table.csv", index=False)
    arguments = tmp_path / "table.csv", "--out", tmp_path, "--rounds", 2, "--budget", 25
    with pytest.raises(SystemExit, match="Fill in"):
        run("clean_texts", monkeypatch, capsys, *arguments)
    sheet = pd.read_csv(tmp_path / "round1.csv")
    sheet.assign(true_label=sheet.text.str[:3]).to_csv(tmp_path / "round1.csv", sep=";", index=False)
    assert run("clean_texts", monkeypatch, capsys, *arguments, "--simulate")[-1] == 100
    cleaned = pd.read_csv(tmp_path / "cleaned.csv")
    assert (cleaned.given != cleaned.text.str[:3]).sum() - (cleaned.label != cleaned.text.str[:3]).sum() >= 25


def test_a_download_is_kept_only_with_the_right_checksum(tmp_path):
    (tmp_path / "file.gz").write_bytes(b"content")
    url = (tmp_path / "file.gz").as_uri()
    with pytest.raises(SystemExit, match="checksum"):
        sources.fetch(tmp_path / "new", url, "0" * 32)
    assert not (tmp_path / "new").exists()
    assert sources.fetch(tmp_path / "new", url, hashlib.md5(b"content").hexdigest()).read_bytes() == b"content"


def test_an_archive_gives_up_only_the_files_that_are_asked_for(folder, tmp_path):
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w") as archive:
        for name in ("cifar-10-batches-bin/test_batch.bin", "stray.bin"):
            archive.add(folder / "cifar-10-batches-bin" / "test_batch.bin", name)
    assert torch.equal(sources.cifar10(tmp_path, False)[1], sources.cifar10(folder, False)[1])
    assert [path.name for path in tmp_path.rglob("*.bin")] == ["test_batch.bin"]


def test_the_readers_keep_labels_with_their_images(folder):
    for images, labels in sources.fashion_mnist(folder, True), sources.cifar10(folder, True):
        assert np.corrcoef(images.mean((1, 2, 3)), labels)[0, 1] > 0.99


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    """Each page starts with a reader's own model, optimizer and data."""
    monkeypatch.chdir(tmp_path)
    model, (x, labels, trusted) = mlp(), noisy_blobs()
    names = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01), "epochs": 8, "torch": torch}
    names |= {"dataset": torch.utils.data.TensorDataset(x, labels), "labels": labels, "trusted": trusted}
    names |= {"features": x, "DataLoader": torch.utils.data.DataLoader}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        for extra in ("lightning", "matplotlib"):
            if extra in block.lower() or (extra == "matplotlib" and "plots" in block):
                pytest.importorskip(extra)
        exec(block, names)
