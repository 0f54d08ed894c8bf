"""Each method trains through a `Trainer` and returns its model after the last epoch."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
lazy from cleanlab.filter import find_label_issues

import labelnoise_toolkit as lt

from . import rivals
from .datasets.task import Rows
from .models import DEVICE
from .second_view import SecondView
from .trainer import Trainer, augment

EARLY = 0.25  # the share of training that is the default criteria's warm-up, and where the baselines stop early
_WATCHED_ROWS = 256


@dataclass(frozen=True)
class Method:
    title: str
    train: Callable[[Trainer], nn.Module]
    trusted: bool = False
    ours: bool = False
    takes_unlabelled: bool = False


def plain(trainer: Trainer) -> nn.Module:
    return trainer.fit("plain", trainer.model(), trainer.train, shared=True)


def early(trainer: Trainer) -> nn.Module:
    return trainer.fit("early", trainer.model(), trainer.train, length=EARLY, shared=True)


def on_trusted(start: Callable[[Trainer], nn.Module], lr_scale: float, trainer: Trainer) -> nn.Module:
    return trainer.fit("trusted", start(trainer), trainer.trusted, lr_scale=lr_scale)


def with_loss(make: Callable[[Trainer], nn.Module], trainer: Trainer) -> nn.Module:
    return trainer.fit("main", trainer.model(), trainer.train, make(trainer))


def cleanlab(trainer: Trainer) -> nn.Module:
    """Drop the rows that it flags from five-fold probabilities of early-stopped models."""
    train, probs = trainer.train, torch.empty(len(trainer.train), trainer.classes)
    for number, fold in enumerate(torch.arange(len(train)) % 5 == torch.arange(5)[:, None]):
        model = trainer.fit(f"fold{number}", trainer.model(), train[~fold], length=EARLY)
        probs[fold] = trainer.logits(model, train[fold]).softmax(1)
    flagged = torch.tensor(find_label_issues(train.y.numpy(), probs.numpy(), n_jobs=1))
    return trainer.fit("main", trainer.model(), train[~flagged])


def estimate(trainer: Trainer) -> tuple[nn.Module, Any]:
    """An early-stopped model, and the transition matrix that its probabilities and last features give."""
    model, features = early(trainer), []
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    start = time.time()
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float().cpu())):
        probs = trainer.logits(model, trainer.train).softmax(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lt.TransitionWarning)
        matrix = lt.TransitionEstimator().fit(probs, trainer.train.y, features=torch.cat(features)).transition_
    trainer.seconds += time.time() - start
    return model, matrix


def corrected(make: Callable[[Any], nn.Module], trainer: Trainer) -> nn.Module:
    """Training goes on from the early-stopped model, as in Xia et al. 2019."""
    model, matrix = estimate(trainer)
    return trainer.fit("main", model, trainer.train, make(matrix), length=1 - EARLY)


def bank(trainer: Trainer, trusted: bool = True, published: bool = False, **options: Any) -> nn.Module:
    model, settings = trainer.model(), trainer.settings
    arguments: Any = model, trainer.trusted.dataset() if trusted else None, trainer.train.y
    if published:
        steps = trainer.warmup_steps(settings.published_warmup)
        made = lt.SoftLabelBank.as_published(*arguments, warmup_steps=steps, alpha=settings.alpha, beta=settings.beta)
    else:
        made = lt.SoftLabelBank(*arguments, warmup_steps=trainer.warmup_steps(EARLY), **options)
    return trainer.fit("main", model, trainer.train, made, soft_labels=lambda: made.soft_labels[:_WATCHED_ROWS])


def bank_on_augmented_rows(trainer: Trainer, second_view: bool = False) -> nn.Module:
    """The trusted rows get the training rows' flips and shifts, as they do in fine-tuning."""
    model, settings = trainer.model(), trainer.settings
    trusted = trainer.trusted.dataset(partial(augment, flips=settings.flips, shift=settings.shift))
    criterion = lt.SoftLabelBank(model, trusted, trainer.train.y, warmup_steps=trainer.warmup_steps(EARLY))
    return trainer.fit("main", model, trainer.train, SecondView(model, criterion) if second_view else criterion)


def bank_on_two_views(trainer: Trainer) -> nn.Module:
    model = trainer.model()
    criterion = lt.SoftLabelBank(model, None, trainer.train.y, warmup_steps=trainer.warmup_steps(EARLY))
    return trainer.fit("main", model, trainer.train, SecondView(model, criterion))


def bank_on_votes(trainer: Trainer) -> nn.Module:
    if trainer.train.votes is None:
        raise ValueError(f"{trainer.settings.dataset} has no annotators' votes. Leave bank_votes out.")
    model, votes = trainer.model(), lt.Votes(trainer.train.votes)
    criterion = lt.SoftLabelBank(model, trainer.trusted.dataset(), votes, warmup_steps=trainer.warmup_steps(EARLY))
    return trainer.fit("main", model, Rows(trainer.train.x, torch.tensor(votes.majority)), criterion)


def net(trainer: Trainer, published: bool = False, **options: Any) -> nn.Module:
    model, trusted, settings = trainer.model(), trainer.trusted.dataset(), trainer.settings
    if published:
        steps, decay = trainer.warmup_steps(settings.published_warmup), settings.net_decay
        made = lt.MetaLabelNet.as_published(
            model, trusted, warmup_steps=steps, beta=settings.net_lr, weight_decay=decay
        )
    else:
        made = lt.MetaLabelNet(model, trusted, warmup_steps=trainer.warmup_steps(EARLY), **options)
    watched = trainer.train[:_WATCHED_ROWS]
    x = watched.x[torch.arange(len(watched))]
    return trainer.fit("main", model, trainer.train, made, soft_labels=lambda: made.soft_labels(x, watched.y))


def coteaching(trainer: Trainer) -> nn.Module:
    """The paper is told the noise rate. Here it is counted on the trusted rows if it can be, or else estimated."""
    trusted: Rows = trainer.trusted
    if trusted.given is not None and len(trusted):
        rate = (trusted.given != trusted.y).float().mean().item()
    else:
        rate = 1 - float(estimate(trainer)[1].diagonal().mean())
    criterion = rivals.CoTeaching(rate, min(10 / trainer.settings.epochs, EARLY))
    return trainer.fit("main", rivals.Pair(trainer.model(), trainer.model(1)), trainer.train, criterion)


def meta_weight_net(trainer: Trainer) -> nn.Module:
    model = trainer.model()
    return trainer.fit("main", model, trainer.train, rivals.MetaWeightNet(model, trainer.trusted))


def joint_optimisation(trainer: Trainer) -> nn.Module:
    criterion = rivals.JointOptimisation(trainer.train.y, trainer.classes, trainer.settings.epochs)
    trainer.fit("labels", trainer.model(), trainer.train, criterion)
    return trainer.fit("main", trainer.model(), trainer.train, rivals.SoftTargets(criterion.labels))


def mlnt(trainer: Trainer) -> nn.Module:
    features: Tensor = trainer.logits(plain(trainer), trainer.train).to(DEVICE)
    model = trainer.model()
    return trainer.fit("main", model, trainer.train, rivals.MLNT(model, features, trainer.settings.mlnt_sets))


def pencil(trainer: Trainer) -> nn.Module:
    return rivals.Pencil(trainer.train.y, trainer.classes, trainer.settings.epochs)


_tuned = partial(Method, trusted=True, takes_unlabelled=True)
METHODS = {
    "plain": Method("Plain training", plain, takes_unlabelled=True),
    "cleanlab": Method("cleanlab, flagged rows dropped", cleanlab),
    "gce": Method("GCE", partial(with_loss, lambda _: lt.GCE())),
    "sce": Method("SCE", partial(with_loss, lambda _: lt.SCE())),
    "bootstrap": Method("Bootstrap", partial(with_loss, lambda _: lt.Bootstrap())),
    "elr": Method("ELR", partial(with_loss, lambda trainer: lt.ELR(len(trainer.train)))),
    "coteaching": Method("Co-teaching", coteaching),
    "pencil": Method("PENCIL", partial(with_loss, pencil)),
    "joint": Method("Joint Optimization", joint_optimisation),
    "mlnt": Method("MLNT", mlnt),
    "forward": Method("`ForwardCorrection`, T estimated", partial(corrected, lt.ForwardCorrection)),
    "reweight": Method("`ImportanceReweight`, T estimated", partial(corrected, lt.ImportanceReweight)),
    "revision": Method("`TRevision`, T estimated", partial(corrected, lt.TRevision)),
    "bank_untrusted": Method("`SoftLabelBank`", partial(bank, trusted=False), ours=True, takes_unlabelled=True),
    "bank_two_views": Method("`SoftLabelBank`, with a second view", bank_on_two_views, ours=True),
    "trusted_only": _tuned("Trusted rows alone", partial(on_trusted, Trainer.model, 1)),
    "early_fine_tune": _tuned("Stop early, then fine-tune", partial(on_trusted, early, 1)),
    "fine_tune": _tuned("Train fully, then fine-tune", partial(on_trusted, plain, 0.1)),
    "meta_weight_net": Method("Meta-Weight-Net", meta_weight_net, trusted=True),
    "bank_published": _tuned("`SoftLabelBank.as_published`", partial(bank, published=True)),
    "net_published": _tuned("`MetaLabelNet.as_published`", partial(net, published=True)),
    "bank": _tuned("`SoftLabelBank`", bank, ours=True),
    "bank_augmented": _tuned("`SoftLabelBank`, trusted rows augmented", bank_on_augmented_rows, ours=True),
    "bank_augmented_two_views": _tuned(
        "`SoftLabelBank`, trusted rows augmented, with a second view",
        partial(bank_on_augmented_rows, second_view=True),
        ours=True,
    ),
    "net": _tuned("`MetaLabelNet`", net, ours=True),
    "bank_lookahead": _tuned("`SoftLabelBank`, look-ahead", partial(bank, steering="lookahead"), ours=True),
    "net_lookahead": _tuned("`MetaLabelNet`, look-ahead", partial(net, steering="lookahead"), ours=True),
    "bank_votes": Method("`SoftLabelBank` on `Votes`", bank_on_votes, trusted=True, ours=True),
    "ceiling": Method("Ceiling: the true labels", plain, takes_unlabelled=True),
}
