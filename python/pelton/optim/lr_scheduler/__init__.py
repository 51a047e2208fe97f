"""Schedules for the learning rates of an optimizer. Call a schedule's `step` after the optimizer's."""

from pelton.optim.lr_scheduler._base import LRScheduler
from pelton.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from pelton.optim.lr_scheduler._cyclic import CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from pelton.optim.lr_scheduler._plateau import ReduceLROnPlateau
from pelton.optim.lr_scheduler._scaling import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
