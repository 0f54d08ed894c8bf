"""The default method: its step, its refit, and the soft labels that it reports."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import UNLABELLED
from .._devices import send
from .._distributed import gather_rows
from .._rows import Storage
from .._state import State, is_set, unset
from ..meta.features import FeatureReader
from ..meta.method import Method
from ..meta.teacher import Teacher
from ..meta.values import Clock, Examples, Targets, Units, face_value, plain_targets
from .annotators import VoteNoise
from .bias import LabelBias
from .config import RelabelConfig
from .gate import Gate, has_caught_up
from .memorisation import Memorisation, fingerprints
from .memory import Bank, Centre, Evidence, Recent, Window, opinion
from .migration import relabeller_entries
from .noise import ClassNoise
from .pool import Calibration, Pool, balancing_offsets, smoothed_shares
from .schedule import Schedule
from .steering import LEAST_BATCH, MOST_READ, Steering


class Relabeller(Method):
    """Trains on ``target = (1 - gate) * given + gate * posterior``, where ``given`` is the label at face value and

    ``posterior ~ exp(w.model * (averaged model - boost * given + offsets) + trusted) * P(label | class) ** w.label``.

    Args:
        reader: Runs the user's model.
        noise: Gives ``P(label | class)``.
        steering: Gives the scores ``trusted``, if there are verified rows.
        config: The constants.
        storage: For a bank, which averages the model over each row's visits. Without, its weights are averaged.
    """

    saved = ("trusted_accuracy",)

    def __init__(
        self,
        reader: FeatureReader,
        noise: ClassNoise,
        steering: Steering | None,
        config: RelabelConfig,
        storage: Storage | None = None,
    ) -> None:
        super().__init__()
        rows = None if storage is None else storage.rows
        self.name = "default" if steering is None else steering.method
        self.name += ", votes" * isinstance(noise, VoteNoise)
        self.config, self.runs_model = config, storage is None or steering is not None
        self.bank = None if storage is None else Bank(storage, config.lag, steering is not None)
        self.teacher, self.centre, self.window = Teacher(reader), Centre(config.lag), Window()
        self.steering, self.noise, self.pool = steering, noise, Pool()
        self.memorisation = Memorisation(config.held_out_share, rows)
        self.gate = Gate(config.boost_scale, config.gain_scale)
        watched = steering is not None and not (steering.has_given and steering.stands_alone)
        self.bias = LabelBias(config.bias_scale, config.significance) if watched else None
        self.schedule = Schedule(rows, 0 if steering is None else min(steering.rows, MOST_READ))
        self.trusted_accuracy = unset()

    @torch.no_grad()
    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        # What the model and the trusted rows say, over all processes, and averaged over time.
        units = self._read(examples, units)
        keys = fingerprints(examples.inputs, units.labels) if examples.index is None else examples.index
        opinions = self._consult(examples, units, clock)
        (labels, keys, model, *consulted), mine = gather_rows([units.labels, keys, *opinions])
        if not len(labels):
            return plain_targets(units)
        given = self.noise.face_value(labels, model)
        evidence = Evidence(self.centre.observe(model, given, clock.step), consulted[-1] if consulted else None)
        if self.bank is not None:
            evidence = self.bank.observe(keys, evidence, clock.step)

        # Measure, and now and then refit the boost, the noise model, the weights and the gate.
        slots = self.memorisation.slots(keys)
        trained = self.memorisation.is_trained(slots) | ~given.any(1)  # an unlabelled unit has nothing to hold out
        self.memorisation.observe(slots, evidence.model, given)
        self.window.add(Recent(evidence.model, labels, trained))
        if consulted:
            self._watch_for_bias(Evidence(*consulted), labels, ~trained)
        if self.schedule.is_refit_due(len(labels), clock):
            self._refit(examples, units, len(labels), clock)

        # An unlabelled unit has zeros for its label, so its target weighs only as much as the gate.
        posterior = self._posterior(evidence, labels, given * trained[:, None])
        target = given.lerp(posterior.to(given), self.gate.value)[mine]
        mass = target.sum(1)
        probs = target / mass[:, None].clamp(min=torch.finfo(mass.dtype).tiny)
        term = None if self.steering is None else self.steering.draw(self.teacher, units.logits, len(labels), clock)
        return Targets(probs, mass * trained[mine], mass.sum(), term)

    def check_classes(self, classes: int) -> None:
        self.noise.check_classes(classes)

    def _read(self, examples: Examples, units: Units) -> Units:
        """From here on, labels are in the noise model's own form."""
        self.noise.start(units.logits)
        if examples.index is None:
            return units
        return Units(units.logits, self.noise.labels_of(examples.index, units.labels))

    def _posterior(self, evidence: Evidence, labels: Tensor, trained_on: Tensor) -> Tensor:
        likelihood = self.noise.log_likelihood(labels, evidence.model)
        return self.pool.logits(self._unlearn(evidence.model, trained_on), evidence.trusted, likelihood).softmax(1)

    def _unlearn(self, model: Tensor, trained_on: Tensor) -> Tensor:
        """What the model would say had it never seen the labels that it was trained on."""
        return model.addcmul(trained_on, self.memorisation.boost, value=-1) if self.config.remove_boost else model

    def _consult(self, examples: Examples, units: Units, clock: Clock) -> list[Tensor]:
        """The model's opinion of a batch; then, if the trusted rows are asked, the teacher's opinion and theirs.

        A bank takes the live logits, and asks the trusted rows about some batches. A net asks the teacher about all.
        """
        if self.runs_model:
            self.teacher.follow(clock.step, self.config.lag)
        if self.steering is not None:
            self.steering.follow(self.teacher, units.logits, clock)
        if self.bank is not None and not (self._is_steered() and self.schedule.is_teacher_due(clock)):
            return [opinion(units.logits)]
        teacher, trusted = self._ask_teacher(examples.inputs, units.labels, units.logits, clock)
        model = teacher if self.bank is None else opinion(units.logits)
        return [model] if trusted is None else [model, teacher, trusted]

    def _ask_teacher(
        self, inputs: Any, labels: Tensor | None, like: Tensor | None = None, clock: Clock | None = None
    ) -> Evidence:
        """``like`` and ``clock`` are those of a training call."""
        _, logits = reading = self.teacher.read(inputs)
        model = opinion(
            logits.to(torch.promote_types(logits.dtype, torch.float32)) if like is None else logits.to(like)
        )
        if labels is not None and len(labels) != len(model):
            raise ValueError(f"There are {len(labels)} labels for {len(model)} rows. Pass one a row, or -100 for none.")
        if self.steering is None or not self._is_steered():
            return Evidence(model, None)
        given = torch.zeros_like(model) if labels is None else self._face_value(labels, model)
        if clock is not None:
            self.steering.learn(self.teacher, inputs, reading, given, clock)
        scores = self.steering.scores(self.teacher, inputs, reading, given)
        return Evidence(model, self.pool.weigh_trusted(scores).to(model))

    def _is_steered(self) -> bool:
        return self.steering is not None and self.steering.is_ready

    def _face_value(self, labels: Tensor, like: Tensor) -> Tensor:
        return self.noise.face_value(send(labels, like), like)

    def _watch_for_bias(self, teacher: Evidence, labels: Tensor, held_out: Tensor) -> None:
        if self.bias is not None and self.steering is not None and teacher.trusted is not None:
            pooled = teacher.trusted.addcmul(teacher.model, self.pool.named_weights.model)
            likelihood = self.noise.log_likelihood(labels, pooled)
            self.bias.observe(self.steering.sharpness * teacher.model, pooled, likelihood, held_out)

    def _refit(self, examples: Examples, units: Units, batch_size: int, clock: Clock) -> None:
        boost, recent, gain = self.memorisation.measure(self.config.significance), self.window.read(), None
        model = self._unlearn(recent.model, self._face_value(recent.labels, recent.model) * recent.trained[:, None])
        if self.steering is None:
            self.noise.fit(self.pool.shifted(model), recent.labels)
            self.pool.fit_to_given(model, self.noise.log_likelihood(recent.labels, model))
        else:
            gain = self._refit_to_trusted(self.steering, examples, units, model, recent.labels, batch_size)
        if not clock.warming_up:
            self.gate.update(boost, gain)
            if self.bias is not None:
                self.gate.open_to(1 - self.bias.label_weight)
        if self.config.balance_classes:
            self.pool.balance(model, self.noise.label_shares.lerp(self.noise.class_shares, self.gate.value))

    def _refit_to_trusted(
        self, steering: Steering, examples: Examples, units: Units, model: Tensor, labels: Tensor, batch_size: int
    ) -> Tensor:
        """Refit the steering, the noise model and the pool. Return the trusted rows' gain."""
        rows = steering.refit(self.teacher, max(batch_size, LEAST_BATCH), model)
        true, untrained, likelihood = face_value(send(rows.true, model), model), slice(len(rows.logits)), None
        if rows.given is None:
            self.noise.fit(self.pool.shifted(model), labels)
        else:
            likelihood = self.noise.fit_with_trusted(self.pool.shifted(model), labels, rows.true, rows.given)[untrained]
        calibration = Calibration(true[untrained], opinion(rows.logits), rows.left_out, likelihood)
        verdict = self.pool.fit_to_trusted(calibration, self.noise.label_shares, self.config.significance)
        caught_up = self._has_caught_up(steering, examples, units)
        if self.bias is not None:
            self.bias.update(verdict.shared_gain * caught_up)
        if self.bias is not None and rows.given is None:
            self.pool.weigh_labels(self.bias.label_weight)
            guesses = self.noise.label_shares, smoothed_shares(true)  # the latter are the truth, or a skewed choice
            margin = self.config.gain_scale * self.bias.label_weight
            self.noise.adopt(self.pool.likelier_shares(model, calibration, *guesses, margin))
        steering.calibrate(verdict.sharpness, smoothed_shares(true), self.noise.class_shares)
        self.trusted_accuracy = verdict.accuracy
        # A change to the model is too like it to show that it has caught up, so there only a bias opens the gate.
        return verdict.gain * caught_up * steering.stands_alone

    def _has_caught_up(self, steering: Steering, examples: Examples, units: Units) -> Tensor:
        reading, given = self.teacher.read(examples.inputs), self._face_value(units.labels, units.logits)
        shared = steering.scores(self.teacher, examples.inputs, reading, given).shared
        (given, model, rival), _ = gather_rows([given, reading.logits.to(given), shared.to(given)])
        if not steering.stands_alone:
            rival = self.pool.named_weights.model * opinion(model) + self.pool.named_weights.shared * rival
        rival = rival + balancing_offsets(rival, self.noise.label_shares)  # a skewed sample is no excuse
        return has_caught_up(model, rival, given)

    def label_inputs(self, inputs: Any, labels: Tensor | None) -> Tensor:
        model, trusted = self._ask_teacher(inputs, labels)
        labels = (torch.full((len(model),), UNLABELLED) if labels is None else labels).to(model.device)
        return self._posterior(Evidence(self.centre(model), trusted), labels, self._face_value(labels, model))

    def label_rows(self, index: Tensor, labels: Tensor, like: Tensor) -> Tensor:
        assert self.bank is not None
        labels = self.noise.labels_of(index, labels)
        given, trained = self._face_value(labels, like), self.memorisation.is_trained(self.memorisation.slots(index))
        posterior = self._posterior(self.bank.read(index, like), labels, given * trained[:, None])
        return posterior.where(self.has_seen(index)[:, None], given + (1 - given.sum(1, keepdim=True)) / like.shape[1])

    def has_seen(self, index: Tensor) -> Tensor:
        assert self.bank is not None
        return self.bank.has_seen(index)

    def transition_matrix(self, classes: int) -> Tensor | None:
        return self.noise.matrix(classes)

    def verified_noise_rate(self) -> float | None:
        return self.noise.overall_rate() if self.steering is not None and self.steering.has_given else None

    def metrics(self) -> dict[str, float]:
        figures = {"gate": self.gate.value, "boost": self.memorisation.boost, "disagreement": self.noise.disagreement}
        if self.steering is not None:
            figures |= {"trust": self.gate.trust, "trusted_accuracy": self.trusted_accuracy}
            figures |= {"label_weight": self.pool.named_weights.label}
        return {name: value.item() for name, value in figures.items() if is_set(value)}

    def migrated(self, old: State) -> State:
        return relabeller_entries(old, self.runs_model, self.config)
