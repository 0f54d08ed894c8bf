"""Fit the noise model and the pool to trusted rows, and find what reason those give to open the gate."""

import torch
from torch import Tensor

from .._devices import send
from .._distributed import gather_rows
from .._state import Stateful, unset
from ..meta.teacher import Teacher
from ..meta.values import Examples, Units, face_value
from .bias import LabelBias
from .config import RelabelConfig
from .gate import echo, has_caught_up
from .memory import Evidence, Recent, opinion
from .noise import ClassNoise
from .pool import Calibration, Pool, balancing_offsets, smoothed_shares
from .steering import LEAST_BATCH, MOST_READ, Steering


class TrustedFit(Stateful):
    """It works on these parts, which belong to the method and are saved with it.

    Attributes:
        accuracy: The pool's, on trusted rows that were never trained on.
        bias: Watched unless the trusted rows can weigh the given label by themselves.
    """

    saved = ("accuracy",)

    def __init__(
        self, steering: Steering, teacher: Teacher, noise: ClassNoise, pool: Pool, config: RelabelConfig
    ) -> None:
        super().__init__()
        self._parts, self.config, self.accuracy = (steering, teacher, noise, pool), config, unset()
        watched = not (steering.has_given and steering.stands_alone)
        self.bias = LabelBias(config.bias_scale, config.significance) if watched else None

    def watch(self, teacher: Evidence, labels: Tensor, held_out: Tensor) -> None:
        """See what the trusted rows' evidence does to the prediction of held-out labels."""
        steering, _, noise, pool = self._parts
        if self.bias is not None and teacher.trusted is not None:
            pooled = teacher.trusted.addcmul(teacher.model, pool.named_weights.model)
            likelihood = noise.log_likelihood(labels, pooled)
            self.bias.observe(steering.sharpness * teacher.model, pooled, likelihood, held_out)

    def refit(self, recent: Recent, examples: Examples, units: Units, batch_size: int) -> Tensor:
        """Return the larger of the trusted rows' gain and the echo. ``recent`` has the boost taken out."""
        (steering, teacher, noise, pool), (model, labels, _) = self._parts, recent
        rows = steering.refit(teacher, max(batch_size, LEAST_BATCH), model)
        (classes, given, place), untrained = rows.labels, slice(len(rows.logits))
        true, opinions = face_value(send(classes, model), model), opinion(rows.logits)
        if given is None:
            noise.fit(pool.shifted(model), labels)
            likelihood, echoed = None, model.new_zeros(())
        else:
            coded = given if place is None else noise.labels_at(place, given)
            read = min(steering.rows, MOST_READ)
            likelihood = noise.fit_with_trusted(pool.shifted(model), labels, classes, coded, read)[untrained]
            marks = face_value(send(given[untrained], model), model)
            echoed = echo(opinions.exp(), true[untrained], marks, self.config.significance)
        calibration = Calibration(true[untrained], opinions, rows.left_out, likelihood)
        verdict = pool.fit_to_trusted(calibration, noise.label_shares, self.config.significance)
        caught_up = self._has_caught_up(examples, units)
        if self.bias is not None:
            self.bias.update(verdict.shared_gain * caught_up)
        if self.bias is not None and given is None:
            pool.weigh_labels(self.bias.label_weight)
            guesses = noise.label_shares, smoothed_shares(true)  # the latter are the truth, or a skewed choice
            # The test is weak, so one guess has the benefit of the doubt: the labels', until they prove biased.
            margin = self.config.gain_scale * (2 * self.bias.label_weight - 1)
            noise.adopt(pool.likelier_shares(model, calibration, *guesses, margin))
        steering.calibrate(verdict.sharpness, smoothed_shares(true), noise.class_shares)
        self.accuracy = verdict.accuracy
        # A change to the model is too like it to show that it has caught up, or to teach it if the labels fall silent
        # early. So there only a bias opens the gate.
        return torch.fmax(verdict.gain * caught_up, echoed) * steering.stands_alone

    def _has_caught_up(self, examples: Examples, units: Units) -> Tensor:
        steering, teacher, noise, pool = self._parts
        reading, given = teacher.read(examples.inputs), noise.face_value(units.labels, units.logits)
        shared = steering.scores(teacher, examples.inputs, reading, given).shared
        (given, model, rival), _ = gather_rows([given, reading.logits.to(given), shared.to(given)])
        if not steering.stands_alone:
            rival = pool.named_weights.model * opinion(model) + pool.named_weights.shared * rival
        rival = rival + balancing_offsets(rival, noise.label_shares)  # a skewed sample is no excuse
        return has_caught_up(model, rival, given)
