"""Files that outlive a process: records, checkpoints and cached work. An interruption never leaves half of one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from .settings import digest

type Record = dict[str, Any]


def lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def save(value: Any, path: Path) -> None:
    torch.save(value, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def cached(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    with lock(path):
        if not path.exists():
            save(compute(), path)
        return torch.load(path, weights_only=True)


def read_records(folder: Path) -> dict[str, Record]:
    """Records by `Run.key`."""
    path = folder / "records.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return {_key(record): record for record in map(json.loads, filter(str.strip, lines))}


def add_record(folder: Path, record: Record) -> None:
    """It replaces any record of the same run."""
    path = folder / "records.jsonl"
    with lock(path):
        records = read_records(folder) | {_key(record): record}
        path.with_suffix(".part").write_text("".join(f"{json.dumps(r)}\n" for r in records.values()))
        path.with_suffix(".part").replace(path)


def _key(record: Record) -> str:
    return digest(record["settings"], record["method"], record["seed"])
