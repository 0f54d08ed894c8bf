"""The benchmark runner, on tiny generated folders in each dataset's layout."""

import json
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

Image = pytest.importorskip("PIL.Image")
for needed in ("matplotlib", "filelock"):
    pytest.importorskip(needed)

from benchmarks import models, trainer  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.datasets import load  # noqa: E402
from benchmarks.presets import EVERY, PRESETS  # noqa: E402
from benchmarks.runner import Workplace, execute  # noqa: E402
from benchmarks.settings import Run, Settings  # noqa: E402

TINY = ["model=small_conv", "pretrained=false", "size=16", "resize=20", "epochs=8", "batch=12", "lr=0.02", "trusted=9"]
COLOURS = 40 + 170 * np.eye(3)


@pytest.fixture(autouse=True)
def restored_denormals():
    """The runner flushes them for the whole process."""
    yield
    torch.set_flush_denormal(False)


def picture(path, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).normal(0, 10, (24, 30, 3))
    Image.fromarray((COLOURS[label] + noise).clip(0, 255).astype(np.uint8)).save(path)


def listing(path, lines):
    """As Windows leaves it: CRLF, and blank lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(("\r\n\r\n".join(lines) + "\r\n\r\n").encode())


def pictures(root, pattern, rows):
    labels = {pattern.format(row=row, label=row % 3): row % 3 for row in range(rows)}
    for key, label in labels.items():
        picture(root / key, label)
    return labels


def pairs(labels):
    return [f"{key} {label}" for key, label in labels.items()]


def clothing1m(root):
    parts = {"noisy_train": 48, "clean_val": 12, "clean_test": 15}
    noisy, val, test = (pictures(root, f"images/0/{name}/{{row}},7.jpg", rows) for name, rows in parts.items())
    for name, labels in zip(parts, (noisy, val, test)):
        listing(root / "annotations" / f"{name}_key_list.txt", labels)
    listing(root / "annotations" / "noisy_label_kv.txt", pairs(noisy))
    listing(root / "annotations" / "clean_label_kv.txt", pairs(val | test))
    return 14, 48, 15


def food101n(root):
    meta = root / "Food-101N_release" / "meta"
    keys = list(pictures(meta.parent / "images", "dish{label}/{row}.jpg", 57))
    listing(meta / "classes.txt", ["class_name", "dish0", "dish1", "dish2"])
    listing(meta / "imagelist.tsv", ["class_name/key", *keys])
    verdicts = (f"{key}\t{int(row < 9)}" for row, key in enumerate(keys[:20]))
    listing(meta / "verified_train.tsv", ["class_name/key\tverification_label", *verdicts])
    test = pictures(root / "food-101" / "images", "dish{label}/{row}.jpg", 15)
    listing(root / "food-101" / "meta" / "test.txt", [key.removesuffix(".jpg") for key in test])
    return 3, 48, 15


def webvision(root):
    train, val = pictures(root, "google/q0001/-{row}.jpg", 48), pictures(root / "val_images_256", "val{row}.jpg", 24)
    listing(root / "info" / "train_filelist_google.txt", [*pairs(train), "google/q0900/absent.jpg 50"])
    listing(root / "info" / "val_filelist.txt", [*pairs(val), "absent.jpg 999"])
    return 50, 48, 15


def votes(root):
    rows = [f"{key},{c},{c}.0,{c if row < 24 else (c + 1) % 3}" for row, (key, c) in enumerate(_eyes(root))]
    listing(root / "votes.csv", ["\ufeffimage,first,second,third", *rows])
    return 3, 48, 15


def _eyes(root):
    return pictures(root, "eyes/{row}.png", 72).items()


def cifar10(root):
    folder, rng = root / "cifar-10-batches-bin", np.random.default_rng(0)
    folder.mkdir(parents=True)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        labels = np.arange(60) % 3
        pixels = (COLOURS[labels].repeat(1024, 1) + rng.normal(0, 60, (60, 3072))).clip(0, 255)
        np.column_stack([labels, pixels]).astype(np.uint8).tofile(folder / f"{name}.bin")


def command(folder, *arguments):
    main([*arguments, "--data", str(folder), "--out", str(folder / "out"), "--cache", str(folder / "cache")])
    path = folder / "out" / "records.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("layout", [clothing1m, food101n, webvision, votes])
def test_each_layout_loads_and_trains(layout, tmp_path):
    name, expected = layout.__name__, layout(tmp_path)
    changes = [*TINY, "test=15"]
    task = load(tmp_path, PRESETS[name].columns[name].changed(changes), 0, tmp_path)
    assert (task.classes, len(task.train), len(task.test), len(task.trusted)) == (*expected, 9)
    assert len({*task.train.x.paths, *task.trusted.x.paths, *task.test.x.paths}) == 48 + 15 + 9
    for rows in (task.train, task.trusted, task.test):
        assert torch.equal(rows.x[torch.arange(len(rows))].mean((2, 3)).argmax(1), rows.y)
    method = "bank_votes" if name == "votes" else "bank"
    (record,) = command(tmp_path, name, "--methods", method, "--jobs", "1", "--set", *changes)
    assert record["accuracy"] > 90 and ("top5" in record) == (name == "webvision")


@pytest.mark.parametrize("layout", [clothing1m, food101n, webvision, votes])
@pytest.mark.parametrize("pattern", ["*.[jp][pn]g", "*.[tc][xs][tv]"])
def test_a_missing_file_is_named(layout, pattern, tmp_path, capsys):
    layout(tmp_path)
    (victim := sorted(tmp_path.rglob(pattern))[0]).unlink()
    with pytest.raises(SystemExit):
        command(tmp_path, layout.__name__, "--jobs", "1", "--set", *TINY, "test=15")
    assert str(victim) in capsys.readouterr().err


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    cifar10(folder := tmp_path_factory.mktemp("cifar"))
    return folder


_SETTINGS = Settings("cifar10", "small_conv", 4, 0.01, "uniform20", trusted=24, batch=32, flips=(3,), shift=1)


@pytest.mark.parametrize("method", EVERY)
def test_each_method_learns(method, small, tmp_path):
    if method == "cleanlab":
        pytest.importorskip("cleanlab")
    settings = replace(_SETTINGS, mlnt_sets=1, beta=100.0, net_lr=0.01, epochs=16 if method == "trusted_only" else 4)
    assert execute(Run(settings, method, 0), Workplace(small, tmp_path))["accuracy"] > 90


@pytest.mark.parametrize("method", ["bank", "meta_weight_net", "joint"])
def test_a_run_in_pieces_equals_an_unbroken_one(method, small, tmp_path, monkeypatch):
    outputs, logits = [], trainer.Trainer.logits
    monkeypatch.setattr(trainer.Trainer, "logits", lambda *args: outputs.append(logits(*args)) or outputs[-1])
    run = Run(replace(_SETTINGS, epochs=2), method, 0)
    execute(run, Workplace(small, tmp_path))
    monkeypatch.setattr(trainer, "time", type("Clock", (), {"time": count(time.time() + 1e6).__next__}))
    pieces = 1
    while execute(run, Workplace(small, tmp_path, trainer.time.time() + 30)) is None:
        pieces += 1
    assert pieces > 2
    torch.testing.assert_close(outputs[0], outputs[-1], rtol=0, atol=1e-3 * torch.cuda.is_available())


def test_jobs_share_the_work_and_a_second_command_repeats_none(small):
    arguments = "cifar10", "--columns", "uniform40", "--methods", "plain", "--seeds", "2", "--jobs", "2", "--set"
    changes = "model=small_conv", "epochs=1", "trusted=9", "test=0"
    records = command(small, *arguments, *changes)
    assert {record["seed"] for record in records} == {0, 1} and {"commit", "hardware", "seconds"} < set(records[0])
    assert command(small, *arguments, *changes) == records
    page, scores = (small / "out" / "index.md").read_text(), [record["accuracy"] for record in records]
    assert f"**{np.mean(scores):.1f}** ± {np.std(scores, ddof=1):.1f} (2), loss " in page
    assert "not run" in page and "*Published:* MSLG" in page and (small / "out" / "cifar10.png").exists()


def test_a_column_is_flagged_if_its_methods_had_different_labels(tmp_path):
    cifar10(tmp_path)
    arguments = "cifar10-small", "--columns", "feature40", "--jobs", "1", "--set", "rows=64", "epochs=1", "trusted=0"
    page = tmp_path / "out" / "index.md"
    command(tmp_path, *arguments, "--methods", "plain", "gce")
    assert "different noisy labels" not in page.read_text()
    (noise,) = (tmp_path / "cache").glob("noise-*.pt")
    torch.save(torch.load(noise).roll(1), noise)
    load.cache_clear()
    command(tmp_path, *arguments, "--methods", "sce")
    assert "different noisy labels in: feature40." in page.read_text()


def test_presets_without_a_record_are_listed_and_have_no_table(tmp_path):
    command(tmp_path)
    page = (tmp_path / "out" / "index.md").read_text()
    assert "|" not in page and all(f"- `{name}`" in page for name in PRESETS)


def test_texts_are_read_and_a_saved_encoder_is_tuned_on_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    words, saved = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "goal", "shares"], tmp_path / "encoder"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(saved)
    listing(saved / "vocab.txt", ["\n".join(words)])
    rows = ["goal goal,sport,sport", "shares,money,money", "goal,sport,sport", "shares shares,money,money"]
    for part in ("train", "test"):
        listing(tmp_path / "texts" / f"{part}.csv", ["text,label,true_label", *rows * 19, *["goal,money,sport"] * 4])
    changes = f"model={saved}", "tokenizer=", "rows=0", "trusted=16", "size=6", "batch=8", "lr=0.01"
    task = load(tmp_path, PRESETS["pretrained-texts"].columns["texts"].changed(changes), 0, tmp_path)
    assert (task.train.y != task.truth).sum() + (task.trusted.y != task.trusted.given).sum() == 4
    (record,) = command(tmp_path, "pretrained-texts", "--methods", "bank", "--seeds", "1", "--set", *changes)
    assert record["accuracy"] == 100


def test_a_saved_image_model_gets_a_new_head_and_is_tuned(small, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=7)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "net")
    settings = replace(_SETTINGS, model=str(tmp_path / "net"), size=16, cosine=True, lr=0.1)
    assert execute(Run(settings, "bank", 0), Workplace(small, tmp_path))["accuracy"] > 90


def test_the_thesis_models_have_their_parameter_counts():
    built = models.thesis_cifar((3, 32, 32), 10), models.thesis_fashion((1, 28, 28), 10)
    assert [sum(weight.numel() for weight in model.parameters()) for model in built] == [1_639_794, 1_199_882]


def test_augmentation_gives_every_flip_and_shift_and_nothing_else():
    image = torch.arange(1.0, 41).view(2, 4, 5)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = [padded[:, top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    torch.manual_seed(0)
    made = trainer.augment(image.expand(500, -1, -1, -1), (3,), 1)
    assert torch.equal(made.unique(dim=0), torch.stack([*crops, *(crop.flip(2) for crop in crops)]).unique(dim=0))
