"""Steps: how a batch becomes an update."""

from fastk.engine.steps.aligned_heads import AlignedHeadsStep
from fastk.engine.steps.ascent import DomainAscentStep
from fastk.engine.steps.gradient import GradientStep
from fastk.engine.steps.regrad import PrototypeStep, ReGradStep
from fastk.engine.steps.ridge import RidgeStep
from fastk.engine.steps.trainer import Trainer

__all__ = [
    "AlignedHeadsStep",
    "DomainAscentStep",
    "GradientStep",
    "PrototypeStep",
    "ReGradStep",
    "RidgeStep",
    "Trainer",
]
