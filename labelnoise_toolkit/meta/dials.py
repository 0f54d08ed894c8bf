"""How far to depart from plain cross-entropy, given what the heads have measured."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .noisy_head import ramp

_OWN_SHARE, _TRUSTING_OWN_SHARE = 0.55, 0.3
_GIVEN_SHARE, _WEAK_GIVEN_SHARE, _OVERRULED_SHARE = 0.4, 0.7, 0.4
_PULL, _TRUSTING_PULL, _WEAK_PULL = 2.5, 1.0, 1.0
_PACE, _WEAK_PACE = 0.2, 0.5
_AMPLE_ROWS = 600
_LAG, _WEAK_LAG = 1 / 4, 1 / 20


def update_trust(state: dict[str, Tensor]) -> None:
    """Trusted rows count in full once they remove 15% of the noisy head's errors. Trust falls more slowly."""
    now = ramp(state["trusted.gain"], 0, 0.15)
    state["trust"] = now.maximum(state.get("trust", now).lerp(now, 0.3))


def encoder_lag(state: dict[str, Tensor]) -> float:
    """Weak heads mean that the model is still learning, and stale features would hold it back."""
    return _WEAK_LAG + (_LAG - _WEAK_LAG) * float(_ability(state))


def _ability(state: dict[str, Tensor]) -> Tensor:
    """From 0 to 1: whether the noisy head is accurate enough to lean on."""
    # The surest rows are nearly always classified rightly, so the ratio estimates the accuracy on true labels.
    surest, overall = state["noisy.agreeing"] / state["noisy.ranked"]
    accuracy, chance = overall / surest.clamp(min=1e-6), 1 / len(state["noisy.counts"])
    # Where the surest rows are clean, the others may be hard rather than wrong, so more is asked of the head.
    able = ramp(accuracy + 0.04 * state["noisy.classwise"], 0.74, 0.82)
    # With few classes or heavy noise, guessing alone gives a high ratio.
    return able * ramp((overall - chance) / (surest - chance).clamp(min=1e-3), 0.55, 0.67)


def set_dials(state: dict[str, Tensor], classes: int) -> None:
    """Store a row of dials for each given label, and a last row for unlabelled rows.

    The dials are the share of the model's own prediction in the soft label, the share of the given label in the
    target, the weight of the pull towards the soft label, the trust in the trusted head, the belief in a rare label,
    the share that an overruled label keeps, and the pace at which a table forgets.
    """
    noisy, able = ramp(state["noisy.rate"], 0, 0.05), _ability(state)
    trust = state["trust"] * state["trusted.covered"] if "trust" in state else noisy.new_zeros(classes + 1, 1)
    # On weak features, a few trusted rows can beat the noisy head and still label worse than the model does.
    trust = trust * (1 - (1 - able) * max(1 - int(state["trusted_count"]) / _AMPLE_ROWS, 0))
    weighed = "trusted.members" in state
    # A weak head still helps a little where noise reaches its surest rows, since then the labels are not just hard.
    weak = (1 - able) * state["noisy.classwise"] * noisy

    own_share = (1 - (1 - _OWN_SHARE) * (able + weak)).lerp(noisy.new_tensor(_TRUSTING_OWN_SHARE), trust)
    given_share = (1 - (1 - _GIVEN_SHARE) * able * noisy - (1 - _WEAK_GIVEN_SHARE) * weak).repeat(classes + 1, 1)
    # Given labels know things that weak heads do not, and the model can learn them.
    kept = (_OVERRULED_SHARE * weighed * (1 - able)).repeat(classes + 1, 1)
    pace = (_WEAK_PACE + (_PACE - _WEAK_PACE) * able).repeat(classes + 1, 1)
    own_share[-1].clamp_(max=0.8)  # an unlabelled row has nothing else to learn from
    given_share[-1] = kept[-1] = 0
    pull = (_PULL * able * noisy + _WEAK_PULL * weak).lerp(noisy.new_tensor(_TRUSTING_PULL), trust * weighed)

    # Near a boundary, a rare class looks like noise in its common neighbour. Unless the noise is seen to reach the
    # surest rows, or trusted rows say otherwise, a rare label is believed.
    shares = state["noisy.counts"] / state["noisy.counts"].sum()
    rare = F.pad(ramp(1 - classes * shares, 0.2, 0.7) * (1 - state["noisy.classwise"]), (0, 1))[:, None]
    belief = rare * (1 - trust * state.get("trusted.doubt", 1))
    state["dials"] = torch.cat([own_share, given_share, pull, trust, belief, kept, pace], 1)
