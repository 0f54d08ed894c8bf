"""Train PyTorch classifiers on wrongly labelled data by changing the loss line.

Names load on first use, so that the noisers, the estimator and the audit never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from ._batch import Batch as Batch
    from ._criterion import Criterion as Criterion
    from .audit import rank_suspects as rank_suspects
    from .audit import rows_to_verify as rows_to_verify
    from .classifier import NoisyLabelClassifier as NoisyLabelClassifier
    from .data import IndexedDataset as IndexedDataset
    from .data import predict_probs as predict_probs
    from .losses.correction import ForwardCorrection as ForwardCorrection
    from .losses.correction import ImportanceReweight as ImportanceReweight
    from .losses.revision import TRevision as TRevision
    from .losses.robust import ELR as ELR
    from .losses.robust import GCE as GCE
    from .losses.robust import SCE as SCE
    from .losses.robust import Bootstrap as Bootstrap
    from .meta.bank import SoftLabelBank as SoftLabelBank
    from .meta.net import MetaLabelNet as MetaLabelNet
    from .meta.values import Targets as Targets
    from .noise.base import Noiser as Noiser
    from .noise.class_dependent import ClassDependentNoiser as ClassDependentNoiser
    from .noise.class_dependent import UniformNoiser as UniformNoiser
    from .noise.feature_dependent import FeatureDependentNoiser as FeatureDependentNoiser
    from .noise.feature_dependent import feature_spread as feature_spread
    from .noise.local import LocallyConcentratedNoiser as LocallyConcentratedNoiser
    from .noise.matrices import class_map_matrix as class_map_matrix
    from .noise.matrices import confusion_based_matrix as confusion_based_matrix
    from .noise.matrices import pair_flip_matrix as pair_flip_matrix
    from .noise.matrices import uniform_matrix as uniform_matrix
    from .noise.multi_label import MultiLabelNoiser as MultiLabelNoiser
    from .relabel.config import RelabelConfig as RelabelConfig
    from .summary import Summary as Summary
    from .suspects import Suspects as Suspects
    from .suspects import read_verified as read_verified
    from .transition.estimator import TransitionEstimator as TransitionEstimator
    from .transition.estimator import TransitionWarning as TransitionWarning
    from .transition.matrix import check_transition as check_transition
    from .transition.matrix import transition_error as transition_error
    from .validation import Accuracy as Accuracy
    from .validation import estimate_accuracy as estimate_accuracy
    from .votes import Votes as Votes

_MODULES = {
    "_batch": "Batch",
    "_criterion": "Criterion",
    "audit": "rank_suspects rows_to_verify",
    "classifier": "NoisyLabelClassifier",
    "data": "IndexedDataset predict_probs",
    "losses.correction": "ForwardCorrection ImportanceReweight",
    "losses.revision": "TRevision",
    "losses.robust": "ELR GCE SCE Bootstrap",
    "meta.bank": "SoftLabelBank",
    "meta.net": "MetaLabelNet",
    "meta.values": "Targets",
    "noise.base": "Noiser",
    "noise.class_dependent": "ClassDependentNoiser UniformNoiser",
    "noise.feature_dependent": "FeatureDependentNoiser feature_spread",
    "noise.local": "LocallyConcentratedNoiser",
    "noise.matrices": "class_map_matrix confusion_based_matrix pair_flip_matrix uniform_matrix",
    "noise.multi_label": "MultiLabelNoiser",
    "relabel.config": "RelabelConfig",
    "summary": "Summary",
    "suspects": "Suspects read_verified",
    "transition.estimator": "TransitionEstimator TransitionWarning",
    "transition.matrix": "check_transition transition_error",
    "validation": "Accuracy estimate_accuracy",
    "votes": "Votes",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
