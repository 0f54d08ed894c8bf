"""Print a table of the cleaning page, or the one on votes. Each cell is the mean over the seeds."""

import argparse
from pathlib import Path

import numpy as np
import torch

from ..runner import Workplace
from . import classifier, ranking, validation, votes
from .tasks import Table

TABLES: dict[str, Table] = {
    "probabilities": ranking.FROM_PROBABILITIES,
    "bank": ranking.FROM_TRAINING,
    "review": ranking.REVIEW,
    "validation": validation.TABLE,
    "classifier": classifier.TABLE,
    "votes": votes.TABLE,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cleaning", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", type=Path, default="data", help="as in python -m benchmarks")
    parser.add_argument("--cache", type=Path, default="runs/cache", help="likewise")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="TASK", help="only these rows of the table")
    args = parser.parse_args(argv)
    table, place = TABLES[args.table], Workplace(args.data, args.cache)
    if args.seeds < 1 or set(args.only or ()) - set(table.tasks):
        parser.error(f"--seeds must be 1 or more, and --only must name some of {list(table.tasks)}.")
    torch.set_flush_denormal(True)
    for row, task in enumerate(args.only or table.tasks):
        try:
            runs = [table.measure(task, place, seed) for seed in range(args.seeds)]
        except FileNotFoundError as error:
            parser.exit(2, f"error: {error} --only leaves {task} out.\n")
        if not row:
            print("| Task |", *(f"{heading} |" for heading in runs[0]))
        means = {heading: np.mean([run[heading] for run in runs]) for heading in runs[0]}
        print(f"| {task} |", *(f"{v:.{2 if 'log loss' in k else 1}f} |" for k, v in means.items()), flush=True)


if __name__ == "__main__":
    main()
