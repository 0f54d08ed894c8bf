"""The time and peak memory of a training step."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
lazy import resource

import torch
from torch.profiler import ProfilerActivity, profile

from ..models import DEVICE
from .loop import CASES, DEFAULTS, PUBLISHED, Case, Loop

_MIB = 2**20
_TURNS = 32


def step_seconds(case: Case) -> dict[str, float]:
    """Methods take short turns, so that they share any disturbance. The first third is not timed."""
    loops = {method: Loop(case, method) for method in ("plain", *case.methods)}
    seconds = dict.fromkeys(loops, 0.0)
    for turn in range(-_TURNS // 2, _TURNS):
        for method, loop in loops.items():
            steps = 1 if method in PUBLISHED else case.steps // _TURNS  # those have no periodic work
            start = time.perf_counter()
            loop.train(steps)
            seconds[method] += (time.perf_counter() - start) / steps / _TURNS * (turn >= 0)
    return seconds


def peak_bytes(case: Case, method: str) -> tuple[int, int]:
    """The most that tensors take over a refit period, the data and the criterion's state apart; and that state."""
    loop, steps = Loop(case, method), max(16 * min(case.trusted, 1024), 4096) // case.batch if method in DEFAULTS else 3
    loop.train(steps)
    loop.optimizer.zero_grad()
    resident = 2 * sum(weight.nbytes for weight in loop.model.parameters())  # with their momentum
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loop.train(steps)
        return resident + torch.cuda.max_memory_allocated() - before, loop.state_bytes()
    # The profiler misses the release of what was made before it began, so the state is rebuilt under it.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loop.train(steps)
        loop.optimizer.zero_grad()
        middle = time.time_ns()
        loop.train(steps)
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.nbytes())
    return resident + max(accumulate(size for when, size in events if when > middle)), loop.state_bytes()


def times(name: str) -> Iterator[str]:
    seconds = step_seconds(CASES[name])
    plain = seconds.pop("plain")
    yield f"plain {1000 * plain:.1f} ms, " + ", ".join(f"{k} {v / plain:.2f}" for k, v in seconds.items())


def memory() -> Iterator[str]:
    for name in ("conv", "transformer", "lstm", "mlp"):
        case = CASES[name]
        plain = peak_bytes(case, "plain")[0]
        peaks = {method: peak_bytes(case, method)[0] for method in case.methods if method in DEFAULTS + PUBLISHED}
        yield f"{name}: plain {plain / _MIB:.1f} MiB, " + ", ".join(f"{k} {v / plain:.2f}" for k, v in peaks.items())


def scale() -> Iterator[str]:
    """`SoftLabelBank` on the small MLP, with one size at a time ten times as large."""
    usual = replace(CASES["mlp_1000_trusted"], methods=("bank",), rows=50_000, steps=256)
    for name, case in {
        "usual": usual,
        "rows": replace(usual, rows=500_000),
        "classes": replace(usual, classes=100),
        "width": replace(usual, shape=(7840,)),
        "trusted rows": replace(usual, trusted=10_000),
    }.items():
        seconds, (peak, state) = step_seconds(case), peak_bytes(case, "bank")
        yield (
            f"{name}: step {1000 * seconds['bank']:.1f} ms (plain {1000 * seconds['plain']:.1f}), "
            f"peak {peak / _MIB:.0f} MiB, state {state / _MIB:.0f} MiB"
        )


def webvision_size() -> Iterator[str]:
    """10,000 steps on 2.4 million rows of 1,000 classes, then the suspect list. It needs a Unix."""

    def most() -> str:
        return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MIB:.2f} GiB at most"

    loop = Loop(replace(CASES["mlp"], shape=(2048,), classes=1000, trusted=10_000, rows=2_400_000), "bank")
    for done in range(2000, 10_001, 2000):
        start = time.perf_counter()
        loop.train(2000)
        yield f"{done} steps: {(time.perf_counter() - start) / 2:.1f} ms a step, {most()}"
    start = time.perf_counter()
    loop.criterion.suspects()
    yield f"suspects: {time.perf_counter() - start:.1f} s, {most()}"
