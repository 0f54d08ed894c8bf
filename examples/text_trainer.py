"""Fine-tune a pretrained encoder on a CSV of noisy text labels with Hugging Face's Trainer.

Rows whose "split" is "test" are scored on their clean label, and "validation" rows are left out. Some training rows
that have a clean label are trusted, and the others are seen with their noisy label only.
Needs pandas and the "transformers" extra.
"""

import tempfile
from typing import Any

import pandas as pd
from texts import read_texts, text_parser
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)

from labelnoise_toolkit import IndexedDataset, SoftLabelBank
from labelnoise_toolkit.integrations.transformers import NoisyLabelTrainer

parser = text_parser(__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder")
parser.add_argument("--rows", type=int, default=3000, help="the most rows to train on, and to test on")
parser.add_argument("--trusted", type=int, default=200, help="the most rows to trust; 0 for none")
parser.add_argument("--epochs", type=int, default=3, help="passes over the training rows")
parser.add_argument("--tokens", type=int, default=32, help="texts are cut to this length")
parser.add_argument("--baseline", action="store_true", help="also train plainly")
args = parser.parse_args()

table, classes = read_texts(args.csv, args.missing)
table = table.sample(frac=1, random_state=0)
test = table.query("split == 'test' and clean_label != ''")[: args.rows]
pool = table.query("split == 'train' and noisy_label != ''")
verified = pool.query("clean_label != ''")[: args.trusted]
pool = pool.drop(verified.index)[: args.rows]
tokenizer = AutoTokenizer.from_pretrained(args.model)
pad = DataCollatorWithPadding(tokenizer)


def encode(rows: pd.DataFrame, **columns: str) -> list[dict[str, Any]]:
    return [
        {
            **tokenizer(row["text"], truncation=True, max_length=args.tokens),
            **{key: classes.index(row[column]) for key, column in columns.items()},
        }
        for row in rows.to_dict("records")
    ]


train = encode(pool, labels="noisy_label")
checked: Any = encode(verified, labels="clean_label", given="noisy_label")
trusted = DataLoader(checked, collate_fn=pad) if checked else None
for name in ["plain training"] * args.baseline + ["SoftLabelBank"]:
    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(classes))
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, per_device_train_batch_size=32, num_train_epochs=args.epochs, learning_rate=1e-4, save_strategy="no"
        )
        if name == "plain training":
            trainer = Trainer(model, settings, pad, train)
        else:
            criterion = SoftLabelBank(model, trusted, [row["labels"] for row in train])
            trainer = NoisyLabelTrainer(model, settings, pad, IndexedDataset(train), criterion=criterion)
        trainer.train()
        if len(test):
            result = trainer.predict(encode(test, labels="clean_label"))
            print(f"{name}: {(result.predictions.argmax(1) == result.label_ids).mean():.1%} test accuracy")

top = pd.DataFrame(criterion.suspects(classes=classes)[:10].to_dict())
print(top.assign(text=pool.text.iloc[top["index"]].str[:70].to_numpy()).drop(columns="index").to_string(index=False))
