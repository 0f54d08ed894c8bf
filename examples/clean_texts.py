"""Clean a CSV of labelled texts: how noisy is it, which rows need checking, and did checking them help?

Each round writes a file of rows to check, and stops until its true_label column is filled in. Run the command again
to go on. The first round is a random sample, and the later ones are suspects. With --simulate the answers come from
the clean_label column. Needs pandas.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from texts import read_texts, text_parser

import labelnoise_toolkit as lt

parser = text_parser(__doc__)
parser.add_argument("--out", type=Path, default="review", help="the folder for the files to check and the result")
parser.add_argument("--rounds", type=int, default=3, help="files to check")
parser.add_argument("--budget", type=int, default=200, help="rows in each")
parser.add_argument("--simulate", action="store_true", help="answer from the clean_label column")
args = parser.parse_args()

table, classes = read_texts(args.csv, args.missing)
table = table.reset_index(names="line")
labels, clean = (table[column].astype(object).replace("", -100) for column in ("noisy_label", "clean_label"))
labelled, rng = table.noisy_label != "", np.random.default_rng(0)
validation = table.split == "validation" if "validation" in set(table.split) else rng.random(len(table)) < 0.1
train = np.flatnonzero((table.split == "train") & labelled & ~validation)
held_out, test = np.flatnonzero((table.split != "test") & labelled & validation), table.query("split == 'test'").index
x = TfidfVectorizer(sublinear_tf=True).fit(table.text[train]).transform(table.text)
args.out.mkdir(parents=True, exist_ok=True)


def review(name: str, rows: lt.Suspects, among: np.ndarray) -> dict[int, str]:
    """The true labels of these rows, by their position in ``among``."""
    path = args.out / f"{name}.csv"
    if not path.exists():
        rows.to_csv(path, show={"text": table.text[among]})
        if not args.simulate:
            raise SystemExit(f"Fill in the true_label column of {path}, then run this again.")
        sheet = pd.read_csv(path, dtype=str, keep_default_na=False)
        sheet.assign(true_label=table.clean_label[among[rows.index]].to_numpy()).to_csv(path, index=False)
    try:
        index, true = lt.read_verified(path, classes)
    except ValueError as error:
        raise SystemExit(str(error)) from error
    return dict(zip(index.tolist(), true.tolist()))


def sample(rows: lt.Suspects) -> lt.Suspects:
    return rows[np.argsort(rows.index)][rng.permutation(len(rows))[: args.budget]]


def fit(verified: dict[int, str]) -> lt.NoisyLabelClassifier:
    return lt.NoisyLabelClassifier(random_state=0).fit(x[train], labels[train], trusted=verified)


verified: dict[int, str] = {}
models = [fit(verified)]
print(models[0].suspects_.summary(), end="\n\n")
for number in range(1, args.rounds + 1):
    suspects = models[-1].suspects_
    chosen = sample(suspects) if number == 1 else suspects[~suspects.verified][: args.budget]
    verified |= review(f"round{number}", chosen, train)
    models.append(fit(verified))
print(models[-1].suspects_.summary(), end="\n\n")

# The validation labels are noisy too, so a random sample of them is checked.
probs = pd.DataFrame(models[-1].predict_proba(x[held_out]), columns=models[-1].classes_)
given = labels[held_out].to_numpy()
checked = review("validation", sample(lt.rank_suspects(probs, given)), held_out)
for name, model in ("before", models[0]), ("after", models[-1]):
    print(f"{name} review: {lt.estimate_accuracy(model.predict(x[held_out]), given, trusted=checked)}")
    if len(scored := test[clean[test] != -100]):
        print(f"{name} review: {np.mean(model.predict(x[scored]) == clean[scored]):.1%} test accuracy")

best = [verified.get(row, label) for row, label in enumerate(labels[train])]
columns = {"label": best, "line": table.line[train], "text": table.text[train]}
models[-1].suspects_.to_csv(args.out / "cleaned.csv", show=columns)
print(f"Wrote {args.out / 'cleaned.csv'}")
