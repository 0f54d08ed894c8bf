"""Lightning and Hugging Face's Trainer, on the real libraries."""

import pytest
import torch
from support import ALL, assert_same, build, mlp, noisy_blobs, plain, snapshot
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta.features import FeatureReader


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

    def make(kind, dropout=0.1, warmup_steps=2, checkpointing=False, wrap=None, column="labels", **options):
        transformers.set_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=20, num_labels=3, **sizes, **dropouts)
        )
        model = model if wrap is None else wrap(model)
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
        if checkpointing:  # later releases of transformers rename it
            renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
            options["activation_checkpointing" if renamed else "gradient_checkpointing"] = True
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
        indexed = lt.IndexedDataset([{"input_ids": row["input_ids"], column: row["labels"]} for row in rows[:64]])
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


class Bare(torch.nn.Module):
    """Takes no labels, and returns its logits in any form."""

    def __init__(self, model, form):
        super().__init__()
        self.model, self.form = model, form

    def forward(self, input_ids):
        return self.form(self.model(input_ids).logits)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda logits: {"logits": logits}, {}),
        (lambda logits: (logits,), {"column": "targets", "label_names": ["targets"]}),
        (lambda logits: logits, {"column": "label", "label_names": ["label"]}),
    ],
)
def test_trainer_with_a_model_that_takes_no_labels(form, options, hugging_face):
    results = []
    for settings in {}, {"wrap": lambda model: Bare(model, form), **options}:
        trainer = hugging_face("bank", **settings)
        trainer.train()
        result = trainer.predict(trainer.eval_dataset)
        results.append((result.predictions, result.label_ids, result.metrics["test_loss"]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("only_model", [False, True])
def test_trainer_logs_metrics_and_restores_the_criterion_with_the_best_model(only_model, hugging_face, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}
    trainer = hugging_face("net", eval_strategy="steps", logging_steps=3, save_only_model=only_model, **best)
    trainer.compute_metrics = lambda _: {"age": trainer.state.global_step}
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert [log["criterion_step"] for log in logs] == [6, 12] and "criterion_gate" in logs[0]
    assert trainer.criterion.step == 6
    assert_same(trainer.criterion.state_dict(), torch.load(tmp_path / "checkpoint-3" / "criterion.pt"))


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("how", ["plain", "named", "lora", "lora on the head"])
def test_a_decoders_features_are_its_hidden_state_at_the_last_real_token(family, how):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, num_labels=3, pad_token_id=0, **sizes)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    body = model.base_model
    if "lora" in how:
        peft = pytest.importorskip("peft")
        options = {"target_modules": ["score"]} if "head" in how else {"task_type": "SEQ_CLS"}
        options["fan_in_fan_out"] = (family, how) == ("GPT2", "lora")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))
    tokens = torch.tensor([[3, 4, 5, 6], [7, 8, 0, 0], [0, 0, 9, 1], [2, 0, 0, 0]])
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    (features,), _ = FeatureReader(model, "score" if how == "named" else None).read(inputs)
    torch.testing.assert_close(features, body(**inputs).last_hidden_state[range(4), [3, 1, 3, 0]])


@pytest.mark.filterwarnings("ignore")
def test_lightning_evaluates_narrow_targets_and_leaves_out_unlabelled_rows():
    lightning = pytest.importorskip("lightning")
    from labelnoise_toolkit.integrations.lightning import NoisyLabelModule

    (x, y, _), model = noisy_blobs(), mlp()
    loader = DataLoader(TensorDataset(x, y.where(torch.arange(256) >= 100, -100).to(torch.int8)), 64)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (found,) = trainer.validate(NoisyLabelModule(model, lt.GCE(), torch.optim.Adam), loader, verbose=False)
    logits, y = model(x[100:]).detach(), y[100:]
    expected = {"val_loss": plain(logits, y).item(), "val_accuracy": (logits.argmax(1) == y).float().mean().item()}
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_trainer_with_one_logit(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from labelnoise_toolkit.integrations.transformers import NoisyLabelTrainer

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, num_labels=1, pad_token_id=0, **sizes)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config)
    rows = [{"input_ids": [1 + row % 19, 1 + row % 7], "labels": float(row % 2)} for row in range(96)]
    settings = transformers.TrainingArguments(tmp_path, max_steps=5, use_cpu=True, disable_tqdm=True, report_to="none")
    trainer = NoisyLabelTrainer(model, settings, train_dataset=rows[:16], criterion=lt.MetaLabelNet(model, rows[16:]))
    trainer.train()
    result = trainer.predict(rows)
    logits, labels = torch.tensor(result.predictions[:, 0]), torch.tensor(result.label_ids).float()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.criterion.method.steering.process.points.shape == (80, 16)
