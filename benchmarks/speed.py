"""The time of a training step, as a multiple of a plain one, and of the array tools beside cleanlab's."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

from .models import DEVICE, mlp, thesis_cifar
from .textbook import TextbookMSLG

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULTS, LOOK_AHEAD, MATRIX = ("bank", "net"), ("published", "textbook"), ("forward", "reweight", "revision")


@dataclass
class Case:
    model: Callable[[int], nn.Module]
    shape: tuple[int, ...]
    methods: tuple[str, ...]
    steps: int = 64
    batch: int = 64
    classes: int = 10
    trusted: int = 128
    rows: int = 4096


CASES = {
    "conv": Case(conv_net, (3, 32, 32), DEFAULTS + LOOK_AHEAD + MATRIX),
    "conv_1000_classes": Case(conv_net, (3, 32, 32), MATRIX, classes=1000),
    "transformer": Case(partial(TokenModel, recurrent=False), (32,), DEFAULTS + LOOK_AHEAD),
    "lstm": Case(partial(TokenModel, recurrent=True), (32,), DEFAULTS + LOOK_AHEAD),
    "mlp": Case(partial(mlp, 784), (784,), DEFAULTS, 512, 128),
    "mlp_1000_trusted": Case(partial(mlp, 784), (784,), DEFAULTS, 512, 128, trusted=1000),
    "clothing1m_size": Case(partial(mlp, 2048), (2048,), DEFAULTS, 512, 128, 14, 14_000, 1_000_000),
}


def criterion_for(method: str, model: nn.Module, trusted: TensorDataset, labels: Tensor, classes: int) -> Any:
    T = lt.uniform_matrix(classes, 0.3)
    return {
        "plain": lambda: lambda logits, target, **_: nn.functional.cross_entropy(logits, target),
        "bank": lambda: lt.SoftLabelBank(model, trusted, labels, warmup_steps=1),
        "net": lambda: lt.MetaLabelNet(model, trusted, warmup_steps=1),
        "published": lambda: lt.SoftLabelBank.as_published(model, trusted, labels, warmup_steps=1),
        "textbook": lambda: TextbookMSLG(model, trusted, labels, classes),
        "forward": lambda: lt.ForwardCorrection(T),
        "reweight": lambda: lt.ImportanceReweight(T),
        "revision": lambda: lt.TRevision(T),
    }[method]()


def step_ratios(case: Case) -> str:
    """Methods take turns of a few steps. The timed stretch follows an untimed one, and includes refits."""
    pool = max(4096, case.trusted)
    x = torch.randint(2000, (pool, *case.shape)) if case.shape == (32,) else torch.randn(pool, *case.shape)
    x, y = x.to(DEVICE), torch.randint(case.classes, (max(case.rows, pool),), device=DEVICE)
    trusted, runs = TensorDataset(x[: case.trusted], y[: case.trusted], y[: case.trusted].roll(1)), {}
    for method in ("plain", *case.methods):
        model = case.model(case.classes).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        runs[method] = model, criterion_for(method, model, trusted, y, case.classes), optimizer
    seconds, timed, turn = dict.fromkeys(runs, 0.0), dict.fromkeys(runs, 0), case.steps // 16
    for number in range(32):
        for method, (model, criterion, optimizer) in runs.items():
            steps = 1 if method in LOOK_AHEAD else turn  # those have no periodic work
            start = time.perf_counter()
            for index in torch.randint(len(y), (steps, case.batch), device=DEVICE):
                inputs = x.index_select(0, index % pool)
                with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                    loss = criterion(model(inputs), y[index], inputs=inputs, index=index)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()
            if number >= 16:
                seconds[method] += time.perf_counter() - start
                timed[method] += steps
    plain = seconds["plain"] / timed["plain"]
    ratios = (f"{method} {seconds[method] / timed[method] / plain:.2f}" for method in case.methods)
    return f"plain {1000 * plain:.1f} ms, " + ", ".join(ratios)


def best_time(action: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def array_tools() -> None:
    from cleanlab.benchmarking.noise_generation import generate_noisy_labels
    from cleanlab.count import estimate_py_and_noise_matrices_from_probabilities as cleanlab_estimate
    from cleanlab.rank import get_label_quality_scores

    true, many, T = np.arange(10**6) % 100, np.arange(10**7) % 10, lt.uniform_matrix(10, 0.4)
    given = lt.UniformNoiser(0.3, 0).corrupt(true)
    probs = (torch.randn(10**6, 100) + 4 * torch.eye(100)[true]).softmax(1).numpy()
    jobs: dict[str, Callable[[], Any]] = {
        "estimate T, 1M x 100": lambda: lt.TransitionEstimator().fit(probs, given),
        "  cleanlab": lambda: cleanlab_estimate(given, probs),
        "rank suspects, 1M x 100": lambda: lt.rank_suspects(probs, given),
        "  cleanlab, scores and sort": lambda: np.argsort(get_label_quality_scores(given, probs)),
        "uniform noise, 10M": lambda: lt.UniformNoiser(0.4, 0).corrupt(many),
        "class-dependent noise, 10M": lambda: lt.ClassDependentNoiser(T, 0).corrupt(many),
        "  cleanlab's generator": lambda: generate_noisy_labels(many, T.T),
    }
    for name, job in jobs.items():
        print(f"{name}: {best_time(job, 1 if 'generator' in name else 2):.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "arrays"], default=[*CASES, "arrays"])
    for name in parser.parse_args().only:
        if name == "arrays":
            array_tools()
        else:
            print(f"{name}: {step_ratios(CASES[name])}", flush=True)
