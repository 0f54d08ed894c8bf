"""When to do the costly things. These constants trade time for freshness, and were set by the cost of a step."""

from .._state import Stateful
from ..meta.values import Clock
from .memory import WINDOW_ROWS

_GROWTH = 4  # early refits come this many times further apart each, so that short runs get some
_ROWS_PER_TRUSTED_ROW = 16  # training rows between refits, each of which runs the model on the trusted rows
_TEACHER_SHARE = 1 / 3
_GOLDEN_RATIO = 0.6180339887  # spreads the teacher's batches evenly, whatever the length of an epoch


class Schedule(Stateful):
    """Counts rows.

    Args:
        rows: The size of the training set, if known.
        trusted_rows: How many are read in a refit.
    """

    saved = ("seen", "seen_in_warm_up", "next_refit")

    def __init__(self, rows: int | None, trusted_rows: int) -> None:
        super().__init__()
        self.rows, self.period = rows, max(WINDOW_ROWS, _ROWS_PER_TRUSTED_ROW * trusted_rows)
        self.seen = self.seen_in_warm_up = self.next_refit = 0

    def is_refit_due(self, batch_size: int, clock: Clock) -> bool:
        """Count a batch, and say whether to refit after it."""
        self.seen += batch_size
        self.seen_in_warm_up += batch_size * clock.warming_up
        if self.seen < self.next_refit and clock.step != clock.warmup_steps:
            return False
        self.next_refit = min(_GROWTH * self.seen, self.seen + self.period)
        return True

    def is_teacher_due(self, clock: Clock) -> bool:
        """A bank remembers what the trusted rows said, so after one pass they need see only some batches."""
        first_pass = self.rows is None or self.seen - self.seen_in_warm_up < self.rows
        return not clock.warming_up and (first_pass or clock.step * _GOLDEN_RATIO % 1 < _TEACHER_SHARE)
