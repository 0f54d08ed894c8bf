"""Carry out runs, several at a time, and record them."""

import multiprocessing
import platform
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .datasets import load
from .datasets.task import Rows
from .methods import METHODS, Method
from .models import DEVICE
from .settings import Run, Settings, digest
from .store import Record, add_record
from .trainer import OutOfTime, Trainer, uses_bfloat16


@dataclass(frozen=True)
class Workplace:
    data: Path
    cache: Path
    deadline: float = float("inf")


def check(run: Run) -> None:
    method, settings = METHODS[run.method], run.settings
    if settings.epochs < 1 or settings.batch < 2 or not 0 <= settings.unlabelled < 1:
        raise ValueError("epochs must be 1 or more, batch 2 or more, and unlabelled a share from 0 to under 1.")
    if settings.unlabelled and not method.takes_unlabelled:
        raise ValueError(f"{run.method} needs every row labelled. Choose other --methods.")


def execute(run: Run, place: Workplace, method: Method | None = None) -> Record | None:
    """The run's record, or None if time ran out."""
    if time.time() > place.deadline:
        return None
    method = method or METHODS[run.method]
    task = load(place.data, run.settings, run.seed, place.cache)
    train = task.train
    if run.method == "ceiling":
        if task.truth is None:
            raise ValueError(f"{run.settings.dataset} has no true training labels, so no ceiling. Leave it out.")
        train = Rows(train.x, task.truth)
    if method.trusted and not len(task.trusted):
        raise ValueError(f"{run.method} needs trusted rows. Add --set trusted=1000, or leave it out.")
    trainer = Trainer(run, train, task.trusted, task.classes, place.cache, place.deadline)
    try:
        model = method.train(trainer)
    except OutOfTime:
        return None
    logits = trainer.logits(model, task.test)
    record: Record = {"settings": run.settings.chosen(), "method": run.method, "seed": run.seed}
    record["labels"] = digest(task.train.y.tolist())
    record["accuracy"] = _accuracy(logits, task.test.y)
    record["log_loss"] = round(torch.nn.functional.cross_entropy(logits, task.test.y).item(), 3)
    if task.classes >= 50:
        record["top5"] = _accuracy(logits, task.test.y, 5)
    if task.validation is not None:
        record["validation"] = _accuracy(trainer.logits(model, task.validation), task.validation.y)
    if trainer.drift:
        record["drift"] = [round(value, 5) for value in trainer.drift]
    trainer.clear()
    return record | {"seconds": round(trainer.seconds, 1), "commit": _commit(), "hardware": _hardware(run.settings)}


def execute_all(runs: list[Run], place: Workplace, out: Path, jobs: int) -> int:
    """Record each run as it ends, and return how many are unfinished."""
    left = len(runs)
    with tqdm(desc="runs", total=len(runs), disable=None) as bar:
        for run, record in _results(runs, place, jobs):
            if record is not None:
                add_record(out, record)
                bar.write(f"{run}: {record['accuracy']:.1f}% in {record['seconds']:.0f} s")
                bar.update()
                left -= 1
    return left


def _results(runs: list[Run], place: Workplace, jobs: int) -> Iterator[tuple[Run, Record | None]]:
    if jobs == 1:
        _set_up(torch.get_num_threads())
        yield from ((run, execute(run, place)) for run in runs)
        return
    threads = max(torch.get_num_threads() // jobs, 1)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _set_up, (threads,))
    try:
        futures = {pool.submit(execute, run, place): run for run in runs}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # the momentum of dead units decays into denormals, which are slow on a CPU
    torch.backends.cudnn.benchmark = True


def _accuracy(logits: Tensor, true: Tensor, top: int = 1) -> float:
    return round(100 * (logits.topk(top).indices == true[:, None]).any(1).double().mean().item(), 2)


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()


def _hardware(settings: Settings) -> str:
    if DEVICE == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    precision = " without bfloat16" if settings.bfloat16 and not uses_bfloat16(settings) else ""
    return f"{processor}{precision}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"
