"""Run what a preset's table lacks, record each run, and rebuild the tables and plots. Run it again to resume."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from .datasets import DATASETS
from .methods import METHODS
from .models import DEVICE
from .presets import PRESETS, Preset
from .report import write_report
from .runner import Workplace, check, execute_all
from .settings import Run
from .store import read_records


def parser() -> argparse.ArgumentParser:
    lists: dict[str, dict[str, str | None]] = {
        "presets": {name: preset.about for name, preset in PRESETS.items()},
        "datasets": {name: reader.__doc__ for name, reader in DATASETS.items()},
        "methods": {name: m.title.replace("`", "") + " (trusted rows)" * m.trusted for name, m in METHODS.items()},
    }
    epilog = "\n\n".join(
        f"{kind}:" + "".join(f"\n  {k:18} {v}" for k, v in rows.items()) for kind, rows in lists.items()
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("presets", nargs="*", metavar="PRESET", help="with none, only the report is rebuilt")
    add("--data", type=Path, default="data", help="the dataset's folder; the small ones download there (default: data)")
    add("--out", type=Path, default="runs", help="for records, tables and plots (default: runs)")
    add("--cache", type=Path, default="runs/cache", help="for checkpoints, noise and features (default: runs/cache)")
    add("--methods", nargs="+", choices=METHODS, metavar="METHOD", help="in place of the preset's")
    add("--columns", nargs="+", metavar="COLUMN", help="only these of the preset's tasks, such as feature40")
    add("--seeds", type=int, help="how many, in place of the preset's")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="change a setting in benchmarks/settings.py")
    add("--jobs", type=int, default=3 if DEVICE == "cuda" else 1, help="runs at once (default: 3 on a GPU, else 1)")
    add("--minutes", type=float, default=float("inf"), help="save and stop after this long")
    add("--redo", action="store_true", help="repeat runs that have a record")
    return parser


def choose(name: str, args: argparse.Namespace) -> tuple[Preset, list[Run]]:
    """The preset as the options change it, and the runs that they ask for. Every table gets one seed before two."""
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}. Choose from {list(PRESETS)}.")
    preset = PRESETS[name]
    if unknown := set(args.columns or ()) - set(preset.columns):
        raise ValueError(f"{name} has no column {sorted(unknown)}. Choose from {list(preset.columns)}.")
    columns = {title: settings.changed(args.set) for title, settings in preset.columns.items()}
    runs = [
        Run(columns[title], method, seed)
        for seed in range(args.seeds or preset.seeds)
        for title in args.columns or columns
        for method in args.methods or preset.methods
    ]
    about = f"{preset.about} Changed: `{' '.join(args.set)}`." if args.set else preset.about
    methods = tuple(dict.fromkeys([*preset.methods, *(args.methods or ())]))
    return replace(preset, about=about, columns=columns, methods=methods), runs


def main(argv: list[str] | None = None) -> None:
    start, cli = time.time(), parser()
    args = cli.parse_args(argv)
    try:
        if args.jobs < 1 or (args.seeds is not None and args.seeds < 1):
            raise ValueError("--jobs and --seeds must be 1 or more.")
        chosen = {name: choose(name, args) for name in args.presets}
        done = {} if args.redo else read_records(args.out)
        runs = list(dict.fromkeys(run for _, wanted in chosen.values() for run in wanted if run.key not in done))
        for run in runs:
            check(run)
        left = execute_all(runs, Workplace(args.data, args.cache, start + 60 * args.minutes), args.out, args.jobs)
    except (ValueError, FileNotFoundError) as error:
        cli.exit(2, f"error: {error}\n")
    page = write_report(PRESETS | {name: preset for name, (preset, _) in chosen.items()}, args.out)
    print(f"Wrote {page}." + f" {left} runs are unfinished: repeat the command to go on." * bool(left))


if __name__ == "__main__":
    main()
