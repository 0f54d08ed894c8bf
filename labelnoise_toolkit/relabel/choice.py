"""Build the default method from a criterion's arguments."""

from typing import Any, Literal

from .._rows import Storage
from ..meta.features import FeatureReader
from ..meta.trusted import TrustedSet
from ..transition.matrix import check_transition
from ..votes import Votes
from .annotators import VoteNoise
from .config import RelabelConfig
from .kernel import KernelSteering
from .label_network import NetworkLookAhead
from .lookahead import LookAhead
from .noise import ClassNoise
from .relabeller import Relabeller

SteeringName = Literal["kernel", "lookahead"]
_EVERY = 8


def relabeller(
    reader: FeatureReader,
    trusted: TrustedSet | None,
    storage: Storage | None,
    config: RelabelConfig | None,
    steering: SteeringName,
    optimizer: Any,
    every: int | None,
    transition: Any,
    votes: Votes | None = None,
) -> Relabeller:
    """``storage`` is a bank's, and None for a net."""
    config = RelabelConfig() if config is None else config
    if not isinstance(config, RelabelConfig):
        raise TypeError(f"config must be a RelabelConfig, not a {type(config).__name__}. Pass RelabelConfig(...).")
    if votes is not None and transition is not None:
        raise ValueError("With Votes, each annotator's matrix is learned. Leave transition= out.")
    known = None if transition is None else check_transition(transition)
    noise = ClassNoise(config.anchor_share, known) if votes is None else VoteNoise(config.anchor_share, votes)
    if steering == "kernel":
        if optimizer is not None or every is not None:
            raise ValueError('optimizer= and every= belong to the look-ahead. Pass steering="lookahead" too.')
        return Relabeller(reader, noise, None if trusted is None else KernelSteering(trusted, config), config, storage)
    if steering != "lookahead":
        raise ValueError(f'steering must be "kernel" or "lookahead", not {steering!r}.')
    if trusted is None or len(trusted) < 2:
        raise ValueError('steering="lookahead" needs two trusted rows or more. Without any, leave steering= out.')
    if optimizer is not None:
        from ..meta.unroll import checked_optimizer  # only this path imports higher

        optimizer = checked_optimizer(optimizer, reader.model)
    kind = NetworkLookAhead if storage is None else LookAhead
    look_ahead = kind(trusted, config, optimizer, _EVERY if every is None else every)
    return Relabeller(reader, noise, look_ahead, config, storage)
