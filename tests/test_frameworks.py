"""Lightning and Hugging Face's Trainer, on the real libraries."""

import pytest
import torch
from support import ALL, assert_same, build, mlp, noisy_blobs, plain, snapshot
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ALL)
def test_lightning_matches_a_hand_written_loop_and_resumes(kind, tmp_path):
    lightning = pytest.importorskip("lightning")
    from labelnoise_toolkit.integrations.lightning import NoisyLabelModule

    x, y, trusted = noisy_blobs()
    loader, held_out = DataLoader(lt.IndexedDataset(TensorDataset(x, y)), 64), DataLoader(TensorDataset(x, y), 256)

    def fit(epochs, **options):
        model = mlp()
        module = NoisyLabelModule(model, build(kind, model, trusted, y), lambda p: torch.optim.Adam(p, 0.01))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(module, loader, held_out, **options)
        return module, trainer

    whole, trainer = fit(3)
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(plain(whole(x), y).item())
    resumed, _ = fit(3, ckpt_path=fit(1)[1].checkpoint_callback.best_model_path)
    assert_same(whole.state_dict(), resumed.state_dict())
    model = mlp()
    criterion, optimizer = build(kind, model, trusted, y), torch.optim.Adam(model.parameters(), 0.01)
    for inputs, target, index in 3 * list(loader):
        optimizer.zero_grad()
        criterion(model(inputs), target, inputs=inputs, index=index).backward()
        optimizer.step()
    assert_same(whole.model.state_dict(), model.state_dict())


@pytest.fixture
def hugging_face(tmp_path):
    transformers = pytest.importorskip("transformers")
    from labelnoise_toolkit.integrations.transformers import NoisyLabelTrainer

    tokens = torch.randint(20, (80, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row.tolist(), "labels": int(row[0] % 3)} for row in tokens]

    def make(kind, dropout=0.1, warmup_steps=2, checkpointing=False, **options):
        transformers.set_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=20, num_labels=3, **sizes, **dropouts)
        )
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "gradient_checkpointing": checkpointing}
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            **quiet,
            **options,
        )
        if kind == "plain":
            return transformers.Trainer(model, settings, train_dataset=rows[:64])
        criterion = build(kind, model, rows[64:], [row["labels"] for row in rows[:64]], warmup_steps)
        indexed = lt.IndexedDataset(rows[:64])
        return NoisyLabelTrainer(model, settings, train_dataset=indexed, eval_dataset=indexed, criterion=criterion)

    return make


@pytest.mark.parametrize("kind", ALL)
def test_trainer_resumes_and_evaluates(kind, hugging_face, tmp_path):
    whole, resumed = hugging_face(kind), hugging_face(kind)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert whole.criterion.step == 12
    assert_same(whole.model.state_dict(), resumed.model.state_dict())
    state, result = snapshot(whole.criterion), resumed.predict(resumed.eval_dataset)
    assert_same(state, resumed.criterion.state_dict())
    expected = plain(torch.tensor(result.predictions), torch.tensor(result.label_ids)).item()
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_trainer_in_warm_up_is_the_plain_trainer_with_accumulation(hugging_face):
    ours = hugging_face("bank", warmup_steps=99)
    ours.train()
    theirs = hugging_face("plain")  # building one reseeds torch
    theirs.model_accepts_loss_kwargs = False  # else it takes BERT's loss as already divided by the accumulation
    theirs.train()
    assert_same(ours.model.state_dict(), theirs.model.state_dict(), 1e-6)


@pytest.mark.parametrize("kind", ["bank", "net", "published bank"])
def test_trainer_with_checkpointing_and_bf16(kind, hugging_face):
    runs = [hugging_face(kind, 0, **options) for options in ({}, {"checkpointing": True}, {"bf16": True})]
    for trainer in runs:
        trainer.train()
    assert_same(runs[0].model.state_dict(), runs[1].model.state_dict(), 1e-5)
    assert_same(runs[0].model.state_dict(), runs[2].model.state_dict(), 0.05)
