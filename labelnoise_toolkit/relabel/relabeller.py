"""The default method: its step, its refit, and the soft labels that it reports."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import UNLABELLED
from .._distributed import gather_rows
from .._rows import Storage
from .._state import State, is_set, unset
from ..meta.features import FeatureReader
from ..meta.method import Method
from ..meta.teacher import Teacher
from ..meta.trusted import TrustedSet
from ..meta.values import Clock, Examples, Targets, Units, plain_targets
from .config import RelabelConfig
from .gate import Gate
from .gaussian_process import GaussianProcess, Prediction
from .memorisation import Memorisation, fingerprints
from .memory import Bank, Centre, Evidence, Recent, Window, opinion
from .migration import relabeller_entries
from .noise import ClassNoise
from .pool import Calibration, Pool, balancing_offsets, smoothed_shares
from .schedule import Schedule
from .trusted_rows import MOST_READ, TrustedRows


class Relabeller(Method):
    """Trains on ``target = (1 - gate) * given + gate * posterior``, where ``given`` is the label at face value and

    ``posterior ~ exp(w.model * (averaged model - boost * given + offsets) + trusted) * P(label | class) ** w.label``.

    Args:
        reader: Runs the user's model.
        trusted: The verified rows, if any.
        config: The constants.
        storage: For a bank, which averages the model over each row's visits. Without, its weights are averaged.
    """

    name = "default"
    saved = ("trusted_accuracy",)

    def __init__(
        self, reader: FeatureReader, trusted: TrustedSet | None, config: RelabelConfig, storage: Storage | None = None
    ) -> None:
        super().__init__()
        if not isinstance(config, RelabelConfig):
            raise TypeError(f"config must be a RelabelConfig, not a {type(config).__name__}. Pass RelabelConfig(...).")
        rows = None if storage is None else storage.rows
        self.config, self.runs_model = config, storage is None or trusted is not None
        self.bank = None if storage is None else Bank(storage, config.lag, trusted is not None)
        self.trusted = None if trusted is None else TrustedRows(trusted, config)
        self.teacher, self.centre, self.window = Teacher(reader), Centre(config.lag), Window()
        self.noise, self.process, self.pool = ClassNoise(config.anchor_share), GaussianProcess(config), Pool()
        self.memorisation = Memorisation(config.held_out_share, rows)
        self.gate = Gate(config.boost_scale, config.gain_scale)
        self.schedule = Schedule(rows, min(len(trusted or ()), MOST_READ))
        self.trusted_accuracy = unset()

    @torch.no_grad()
    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        # What the model and the trusted rows say, over all processes, and averaged over time.
        keys = fingerprints(examples.inputs, units.labels) if examples.index is None else examples.index
        model, trusted = self._consult(examples, units, clock)
        columns = [units.labels, keys, model] + ([] if trusted is None else [trusted])
        (labels, keys, model, *rest), mine = gather_rows(columns)
        if not len(labels):
            return plain_targets(units)
        given = self.noise.face_value(labels, model)
        evidence = Evidence(self.centre.observe(model, given, clock.step), rest[0] if rest else None)
        if self.bank is not None:
            evidence = self.bank.observe(keys, evidence, clock.step)

        # Measure, and now and then refit the boost, the noise model, the weights and the gate.
        slots = self.memorisation.slots(keys)
        trained = self.memorisation.is_trained(slots) | ~given.any(1)  # an unlabelled unit has nothing to hold out
        self.memorisation.observe(slots, evidence.model, given)
        self.window.add(Recent(evidence.model, labels, trained))
        if self.schedule.is_refit_due(len(labels), clock):
            self._refit(examples, units, len(labels), clock)

        # An unlabelled unit has zeros for its label, so its target weighs only as much as the gate.
        posterior = self._posterior(evidence, labels, given * trained[:, None])
        target = given.lerp(posterior.to(given), self.gate.value)[mine]
        mass = target.sum(1)
        probs = target / mass[:, None].clamp(min=torch.finfo(mass.dtype).tiny)
        model_run = self.teacher.reader.model
        term = None if self.trusted is None else self.trusted.draw(model_run, units.logits, len(labels), clock)
        return Targets(probs, mass * trained[mine], mass.sum(), term)

    def _posterior(self, evidence: Evidence, labels: Tensor, trained_on: Tensor) -> Tensor:
        likelihood = self.noise.log_likelihood(labels, evidence.model)
        return self.pool.logits(self._unlearn(evidence.model, trained_on), evidence.trusted, likelihood).softmax(1)

    def _unlearn(self, model: Tensor, trained_on: Tensor) -> Tensor:
        """What the model would say had it never seen the labels that it was trained on."""
        return model.addcmul(trained_on, self.memorisation.boost, value=-1) if self.config.remove_boost else model

    def _consult(self, examples: Examples, units: Units, clock: Clock) -> Evidence:
        """A bank takes the live logits, and the trusted rows' word on some batches. A net asks the teacher for both."""
        if self.runs_model:
            self.teacher.follow(clock.step, self.config.lag)
        if self.bank is None:
            return self._ask_teacher(examples.inputs, units.labels, units.logits)
        due = is_set(self.process.duals) and self.schedule.is_teacher_due(clock)
        trusted = self._ask_teacher(examples.inputs, units.labels, units.logits).trusted if due else None
        return Evidence(opinion(units.logits), trusted)

    def _ask_teacher(self, inputs: Any, labels: Tensor | None, like: Tensor | None = None) -> Evidence:
        features, logits = self.teacher.read(inputs)
        model = opinion(
            logits.to(torch.promote_types(logits.dtype, torch.float32)) if like is None else logits.to(like)
        )
        if labels is not None and len(labels) != len(model):
            raise ValueError(f"There are {len(labels)} labels for {len(model)} rows. Pass one a row, or -100 for none.")
        if not is_set(self.process.duals):
            return Evidence(model, None)
        given = torch.zeros_like(model) if labels is None else self._face_value(labels, model)
        return Evidence(model, self.pool.weigh_trusted(self.process.predict(features, given)).to(model))

    def _face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        return self.noise.face_value(labels.to(like.device, non_blocking=like.is_cuda), like)

    def _refit(self, examples: Examples, units: Units, batch_size: int, clock: Clock) -> None:
        boost, recent, gain = self.memorisation.measure(self.config.significance), self.window.read(), None
        model = self._unlearn(recent.model, self._face_value(recent.labels, recent.model) * recent.trained[:, None])
        if self.trusted is None:
            self.noise.fit(self.pool.shifted(model), recent.labels)
            self.pool.fit_to_given(model, self.noise.log_likelihood(recent.labels, model))
        else:
            gain = self._refit_to_trusted(self.trusted, model, recent.labels, batch_size)
            gain = gain * self._has_caught_up(examples, units)
        if not clock.warming_up:
            self.gate.update(boost, gain)
        if self.trusted is not None and not is_set(self.process.given):
            self.pool.discount_labels(self.config.label_discount * self.gate.trust)
        if self.config.balance_classes:
            self.pool.balance(model, self.noise.label_shares.lerp(self.noise.class_shares, self.gate.value))

    def _refit_to_trusted(self, trusted: TrustedRows, model: Tensor, labels: Tensor, batch_size: int) -> Tensor:
        """Refit the noise model, the Gaussian process and the pool. Return the trusted rows' gain."""
        rows = trusted.read(self.teacher, max(batch_size, 32), model)
        true, untrained = self._face_value(rows.true, model), slice(rows.untrained)
        if rows.given is None:
            self.noise.fit(self.pool.shifted(model), labels)
            given = likelihood = None
        else:
            likelihood = self.noise.fit_with_trusted(self.pool.shifted(model), labels, rows.true, rows.given)[untrained]
            given = self._face_value(rows.given, model)
        left_out = Prediction(*(term[untrained] for term in self.process.fit(rows.features, true, given)))
        calibration = Calibration(true[untrained], opinion(rows.logits[untrained]), left_out, likelihood)
        shares = self.noise.label_shares
        gain, self.trusted_accuracy = self.pool.fit_to_trusted(calibration, shares, self.config.significance)
        if rows.given is None:  # their class shares are either the truth, or a skew in how they were chosen
            guesses = shares, smoothed_shares(true)
            self.noise.adopt(self.pool.likelier_shares(model, calibration, *guesses, self.config.gain_scale))
        trusted.match_shares(smoothed_shares(true), self.noise.class_shares)
        return gain

    def _has_caught_up(self, examples: Examples, units: Units) -> Tensor:
        """Whether the model predicts this batch's labels as well as the trusted rows do, and better than a constant.

        If not, it trails them only because it has yet to learn what the labels say, which plain training will mend.
        """
        (features, model), given = self.teacher.read(examples.inputs), self._face_value(units.labels, units.logits)
        shared = self.process.predict(features, given).shared
        (given, model, shared), _ = gather_rows([given, model.to(given), shared.to(given)])
        shared = shared + balancing_offsets(shared, self.noise.label_shares)  # a skewed sample is no excuse
        by_model, by_trusted = (given.gather(1, scores.argmax(1, keepdim=True)).sum() for scores in (model, shared))
        return (by_model >= by_trusted) & (by_model > given.sum(0).max())

    def label_inputs(self, inputs: Any, labels: Tensor | None) -> Tensor:
        model, trusted = self._ask_teacher(inputs, labels)
        labels = (torch.full((len(model),), UNLABELLED) if labels is None else labels).to(model.device)
        return self._posterior(Evidence(self.centre(model), trusted), labels, self._face_value(labels, model))

    def label_rows(self, index: Tensor, labels: Tensor, like: Tensor) -> Tensor:
        assert self.bank is not None
        given, trained = self._face_value(labels, like), self.memorisation.is_trained(self.memorisation.slots(index))
        posterior = self._posterior(self.bank.read(index, like), labels, given * trained[:, None])
        return posterior.where(
            self.bank.has_seen(index)[:, None], given + (1 - given.sum(1, keepdim=True)) / like.shape[1]
        )

    def metrics(self) -> dict[str, float]:
        figures = {"gate": self.gate.value, "boost": self.memorisation.boost, "disagreement": self.noise.disagreement}
        if self.trusted is not None:
            figures |= {"trust": self.gate.trust, "trusted_accuracy": self.trusted_accuracy}
        return {name: value.item() for name, value in figures.items() if is_set(value)}

    def migrated(self, old: State) -> State:
        return relabeller_entries(old, self.runs_model, self.config)
