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
from .multi_label import LabelNoise
from .noise import ClassNoise
from .relabeller import Relabeller
lazy from ..meta.unroll import checked_optimizer  # it imports higher

type SteeringName = Literal["kernel", "lookahead"]
_EVERY = 8


def _checked(config: RelabelConfig | None) -> RelabelConfig:
    config = RelabelConfig() if config is None else config
    if not isinstance(config, RelabelConfig):
        raise TypeError(f"config must be a RelabelConfig, not a {type(config).__name__}. Pass RelabelConfig(...).")
    return config


def noise_model(
    config: RelabelConfig | None, transition: Any, *, votes: Votes | None = None, multi_label: bool = False
) -> ClassNoise:
    share = _checked(config).anchor_share
    if votes is None and not multi_label:
        return ClassNoise(share, None if transition is None else check_transition(transition))
    if transition is not None:
        raise ValueError("With Votes or multi_label, a matrix is learned for each. Leave transition= out.")
    return LabelNoise(share) if votes is None else VoteNoise(share, votes)


def relabeller(
    reader: FeatureReader,
    trusted: TrustedSet | None,
    storage: Storage | None,
    config: RelabelConfig | None,
    steering: SteeringName,
    optimizer: Any,
    every: int | None,
    noise: ClassNoise,
) -> Relabeller:
    """``storage`` is a bank's, and None for a net."""
    config = _checked(config)
    if steering == "kernel":
        if optimizer is not None or every is not None:
            raise ValueError('optimizer= and every= belong to the look-ahead. Pass steering="lookahead" too.')
        return Relabeller(reader, noise, None if trusted is None else KernelSteering(trusted, config), config, storage)
    if steering != "lookahead":
        raise ValueError(f'steering must be "kernel" or "lookahead", not {steering!r}.')
    if trusted is None or len(trusted) < 2:
        raise ValueError('steering="lookahead" needs two trusted rows or more. Without any, leave steering= out.')
    if optimizer is not None:
        optimizer = checked_optimizer(optimizer, reader.model)
    kind = NetworkLookAhead if storage is None else LookAhead
    look_ahead = kind(trusted, config, optimizer, _EVERY if every is None else every)
    return Relabeller(reader, noise, look_ahead, config, storage)
