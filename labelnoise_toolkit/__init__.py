"""Train PyTorch classifiers on wrongly labelled data by changing the loss line.

Names load on first use, so that the noisers, the estimator and the audit never import torch.
"""

lazy from ._batch import Batch
lazy from ._criterion import Criterion
lazy from .audit import rank_suspects, rows_to_verify
lazy from .classifier import NoisyLabelClassifier
lazy from .data import IndexedDataset, predict_probs
lazy from .losses.correction import ForwardCorrection, ImportanceReweight
lazy from .losses.revision import TRevision
lazy from .losses.robust import ELR, GCE, SCE, Bootstrap
lazy from .meta.bank import SoftLabelBank
lazy from .meta.net import MetaLabelNet
lazy from .meta.values import Targets
lazy from .noise.base import Noiser
lazy from .noise.class_dependent import ClassDependentNoiser, UniformNoiser
lazy from .noise.feature_dependent import FeatureDependentNoiser, feature_spread
lazy from .noise.local import LocallyConcentratedNoiser
lazy from .noise.matrices import class_map_matrix, confusion_based_matrix, pair_flip_matrix, uniform_matrix
lazy from .noise.multi_label import MultiLabelNoiser
lazy from .relabel.config import RelabelConfig
lazy from .summary import Summary
lazy from .suspects import Suspects, read_verified
lazy from .transition.estimator import TransitionEstimator, TransitionWarning
lazy from .transition.matrix import check_transition, transition_error
lazy from .validation import Accuracy, estimate_accuracy
lazy from .votes import Votes

__version__ = "0.3.0"
__all__ = [
    "ELR",
    "GCE",
    "SCE",
    "Accuracy",
    "Batch",
    "Bootstrap",
    "ClassDependentNoiser",
    "Criterion",
    "FeatureDependentNoiser",
    "ForwardCorrection",
    "ImportanceReweight",
    "IndexedDataset",
    "LocallyConcentratedNoiser",
    "MetaLabelNet",
    "MultiLabelNoiser",
    "Noiser",
    "NoisyLabelClassifier",
    "RelabelConfig",
    "SoftLabelBank",
    "Summary",
    "Suspects",
    "TRevision",
    "Targets",
    "TransitionEstimator",
    "TransitionWarning",
    "UniformNoiser",
    "Votes",
    "check_transition",
    "class_map_matrix",
    "confusion_based_matrix",
    "estimate_accuracy",
    "feature_spread",
    "pair_flip_matrix",
    "predict_probs",
    "rank_suspects",
    "read_verified",
    "rows_to_verify",
    "transition_error",
    "uniform_matrix",
]
