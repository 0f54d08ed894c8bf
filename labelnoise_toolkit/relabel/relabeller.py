"""The default method: its step, its refit, and the soft labels that it reports."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import UNLABELLED
from .._devices import send
from .._distributed import gather_rows
from .._positions import Picked, spread_sample
from .._rows import Storage
from .._state import State, is_set
from ..meta.features import FeatureReader
from ..meta.method import Method
from ..meta.teacher import Teacher
from ..meta.values import Clock, Examples, Targets, Units, plain_targets
from .config import RelabelConfig
from .gate import Gate
from .memorisation import Memorisation, PairedMemorisation, fingerprints
from .memory import WINDOW_ROWS, Bank, Centre, Evidence, Recent, Window, opinion
from .migration import relabeller_entries
from .noise import POSITIONS_PER_ROW, ClassNoise
from .pool import Pool
from .schedule import Schedule
from .steering import MOST_READ, Steering
from .trusted_fit import TrustedFit

_SAMPLED_ROWS = 128  # the positions that are sampled from a batch count as this many rows at most


class Seen(NamedTuple):
    """Units that are ready for their targets.

    Attributes:
        given: Their labels at face value.
        trained: Which of them are not held out.
        mine: Which are this process's.
        rows: The number of examples in all processes' batches.
    """

    evidence: Evidence
    labels: Tensor
    given: Tensor
    trained: Tensor
    mine: slice
    rows: int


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
        self.name += noise.suffix
        self.takes_positions = storage is None and (steering is None or steering.stands_alone)
        self.config, self.runs_model = config, storage is None or steering is not None
        self.bank = None if storage is None else Bank(storage, config.lag, steering is not None)
        self.teacher, self.centre, self.window = Teacher(reader), Centre(config.lag), Window()
        self.steering, self.noise, self.pool = steering, noise, Pool()
        if steering is None:  # the boost alone then opens the gate, and nothing checks it
            self.memorisation: Memorisation = PairedMemorisation(config.held_out_share, rows, caution=2)
        else:
            self.memorisation = Memorisation(config.held_out_share, rows)
        checked = steering is not None and steering.has_given and steering.stands_alone  # by counts, and by a rival
        self.gate = Gate(config.gain_scale if checked else config.boost_scale, config.gain_scale)
        self.trusted_fit = None if steering is None else TrustedFit(steering, self.teacher, noise, self.pool, config)
        self.schedule = Schedule(rows, 0 if steering is None else min(steering.rows, MOST_READ))

    @torch.no_grad()
    def learn(self, examples: Examples, units: Units, clock: Clock) -> Targets:
        units = self._read(examples, units)
        opinions = self._consult(examples, units, clock)
        observe = self._observe_rows if units.positions is None else self._observe_positions
        seen = observe(examples, units, opinions, clock)
        if seen is None:
            return plain_targets(units)

        # An unlabelled unit has zeros for its label, so its target weighs as much as the gate at most.
        posterior = self._posterior(seen.evidence, seen.labels, seen.given * seen.trained[:, None])
        target = seen.given.lerp(posterior.to(seen.given), self.gate.value)[seen.mine]
        mass = target.sum(1)
        probs = target / mass[:, None].clamp(min=torch.finfo(mass.dtype).tiny)
        mass = mass.where(seen.labels[seen.mine] >= 0, mass * _certainty(probs))
        term = None if self.steering is None else self.steering.draw(self.teacher, units, seen.rows, clock)
        return Targets(probs, mass * seen.trained[seen.mine], mass.sum(), term)

    def _observe_rows(self, examples: Examples, units: Units, opinions: list[Tensor], clock: Clock) -> Seen | None:
        """Join all processes' rows, average their evidence over time, and measure it."""
        (labels, keys, model, *consulted), mine = gather_rows([units.labels, _keys(examples, units), *opinions])
        if not len(labels):
            return None
        given = self.noise.face_value(labels, model)
        model = self.centre.observe(model, given, len(labels), clock.step)
        evidence = Evidence(model, consulted[-1] if consulted else None)
        if self.bank is not None:
            evidence = self.bank.observe(keys, evidence, clock.step)
        slots = self.memorisation.slots(keys)
        trained = self.memorisation.is_trained(slots) | (labels < 0)  # an unlabelled unit has nothing to hold out
        self.memorisation.observe(slots, evidence.model, given)
        self.window.add(Recent(evidence.model, labels, trained))
        if consulted and self.trusted_fit is not None:
            self.trusted_fit.watch(Evidence(*consulted), labels, ~trained)
        if self.schedule.is_refit_due(len(labels), clock):
            self._refit(examples, units, len(labels), clock)
        return Seen(evidence, labels, given, trained, mine, len(labels))

    def _observe_positions(self, examples: Examples, units: Units, opinions: list[Tensor], clock: Clock) -> Seen | None:
        """Measure on a sample of all processes' positions, so that time and memory do not grow with their number."""
        assert units.positions is not None
        keys, (own,), per_row = _keys(examples, units), opinions, self.noise.positions_per_row
        every_slot = self.memorisation.slots_at(keys, units.positions)
        sample = send(spread_sample(len(own), _SAMPLED_ROWS * per_row, clock.step), own)
        (labels, slots, model), _ = gather_rows([column[sample] for column in (units.labels, every_slot, own)])
        rows = len(gather_rows([keys])[0][0])
        if not len(labels):
            return None
        given = self.noise.face_value(labels, model)
        model = self.centre.observe(model, given, rows, clock.step)
        few = send(spread_sample(len(labels), POSITIONS_PER_ROW * rows), own)  # so that the slots span many examples
        self.memorisation.observe(slots[few], model[few], given[few])
        self.window.add(Recent(model, labels, self.memorisation.is_trained(slots)), per_row * WINDOW_ROWS)
        if self.schedule.is_refit_due(max(rows, len(labels) // per_row), clock):
            self._refit(examples, units, len(keys), clock)
        given, trained = self.noise.face_value(units.labels, own), self.memorisation.is_trained(every_slot)
        return Seen(Evidence(self.centre(own), None), units.labels, given, trained, slice(None), rows)

    def check_classes(self, classes: int) -> None:
        self.noise.check_classes(classes)

    def _read(self, examples: Examples, units: Units) -> Units:
        """From here on, labels are in the noise model's own form."""
        self.noise.start(units.logits)
        if units.positions is not None:
            self.noise.expect(units.positions.shape)
            return replace(units, labels=self.noise.labels_at(units.positions.place, units.labels))
        if examples.index is None:
            return units
        return replace(units, labels=self.noise.labels_of(examples.index, units.labels))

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
        if logits.dim() > 2:
            raise ValueError("Each row has many labels. Pass them all as given, with -100 at the padding.")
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

    def _refit(self, examples: Examples, units: Units, batch_size: int, clock: Clock) -> None:
        boost, recent, gain = self.memorisation.measure(self.config.significance), self.window.read(), None
        given = self._face_value(recent.labels, recent.model)
        model = self._unlearn(recent.model, given * recent.trained[:, None])
        if self.trusted_fit is None:
            self.noise.fit(self.pool.shifted(model), recent.labels)
            held_out = ~recent.trained & self.memorisation.has_enough_held_out()
            likelihood = self.noise.log_likelihood(recent.labels, model)
            self.pool.fit_to_given(model, likelihood, held_out)
            self.pool.sharpen(model, likelihood, given, self.config.sharpening, self.config.heavy_noise)
        else:
            gain = self.trusted_fit.refit(recent._replace(model=model), examples, units, batch_size)
        if not clock.warming_up:
            self.gate.update(boost, gain)
            if self.trusted_fit is not None and self.trusted_fit.bias is not None:
                self.gate.open_to(1 - self.trusted_fit.bias.label_weight)
        if self.config.balance_classes and self.trusted_fit is None:
            self.pool.keep_alive(model, self.noise.label_shares, units.class_weights)
        elif self.config.balance_classes:
            self.pool.balance(model, self.noise.label_shares.lerp(self.noise.class_shares, self.gate.value))

    def label_inputs(self, inputs: Any, labels: Tensor | None) -> Tensor:
        if labels is not None and isinstance(inputs, Picked):
            self.noise.expect(inputs.positions.shape)
            labels = self.noise.labels_at(inputs.positions.place, labels)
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
        if self.trusted_fit is not None:
            figures |= {"trust": self.gate.trust, "trusted_accuracy": self.trusted_fit.accuracy}
            figures |= {"label_weight": self.pool.named_weights.label}
        return {name: value.item() for name, value in figures.items() if is_set(value)}

    def migrated(self, old: State) -> State:
        return relabeller_entries(old, self.runs_model, self.config)


def _certainty(probs: Tensor) -> Tensor:
    """``(classes * sum probs^2 - 1) / (classes - 1)``: 0 for even probabilities, and 1 for one-hot ones.

    An unlabelled row's target is only the teacher's guess. At full weight, many vague ones would outweigh the labels,
    and hold the model where its teacher is.
    """
    classes = probs.shape[1]
    return (probs - 1 / classes).square_().sum(1).mul_(classes / (classes - 1))


def _keys(examples: Examples, units: Units) -> Tensor:
    """What tells the examples apart."""
    if examples.index is not None:
        return examples.index
    if units.positions is None:
        return fingerprints(examples.inputs, units.labels)
    return fingerprints(examples.inputs, units.labels.new_empty(units.positions.shape[0]))
