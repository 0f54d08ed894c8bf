"""How far to depart from plain cross-entropy, given what the heads have measured."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .noisy_head import ramp

_OWN_SHARE, _TRUSTING_OWN_SHARE = 0.55, 0.3
_GIVEN_SHARE = 0.4
_PULL, _TRUSTING_PULL = 2.5, 1.0


def update_trust(state: dict[str, Tensor]) -> None:
    """Trusted rows count in full once they remove 15% of the noisy head's errors. Trust falls more slowly."""
    now = ramp(state["trusted.gain"], 0, 0.15)
    state["trust"] = now.maximum(state.get("trust", now).lerp(now, 0.3))


def set_dials(state: dict[str, Tensor], classes: int) -> None:
    """Store a row of five dials for each given label, and a last row for unlabelled rows.

    The dials are the share of the model's own prediction in the soft label, the share of the given label in the
    target, the weight of the pull towards the soft label, the trust in the trusted head, and the belief in a rare
    label.
    """
    noisy = ramp(state["noisy.rate"], 0, 0.05)
    # Where the surest rows are clean, the others may be hard rather than wrong, so more is asked of the head.
    able = ramp(state["noisy.accuracy"] + 0.04 * state["noisy.classwise"], 0.74, 0.82)
    trust = state["trust"] * state["trusted.covered"] if "trust" in state else noisy.new_zeros(classes + 1, 1)

    own_share = (1 - (1 - _OWN_SHARE) * able).lerp(noisy.new_tensor(_TRUSTING_OWN_SHARE), trust)
    given_share = (1 - (1 - _GIVEN_SHARE) * able * noisy).repeat(classes + 1, 1)
    own_share[-1].clamp_(max=0.8)  # an unlabelled row has nothing else to learn from
    given_share[-1] = 0
    pull = (_PULL * able * noisy).lerp(noisy.new_tensor(_TRUSTING_PULL), trust * ("trusted.members" in state))

    # Near a boundary, a rare class looks like noise in its common neighbour. Unless the noise is seen to reach the
    # surest rows, or trusted rows say otherwise, a rare label is believed.
    shares = state["noisy.counts"] / state["noisy.counts"].sum()
    rare = F.pad(ramp(1 - classes * shares, 0.2, 0.7) * (1 - state["noisy.classwise"]), (0, 1))[:, None]
    belief = rare * (1 - trust * state.get("trusted.doubt", 1))
    state["dials"] = torch.cat([own_share, given_share, pull, trust, belief], 1)
