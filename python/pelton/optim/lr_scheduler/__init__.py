"""Schedules for the learning rates of an optimizer. Call a schedule's `step` after the optimizer's."""

import typing as _typing

from pelton._utils.lacking import lacking as _lacking
from pelton.optim.lr_scheduler._base import LRScheduler as LRScheduler
from pelton.optim.lr_scheduler._combined import ChainedScheduler as ChainedScheduler
from pelton.optim.lr_scheduler._combined import SequentialLR as SequentialLR
from pelton.optim.lr_scheduler._cyclic import CosineAnnealingLR as CosineAnnealingLR
from pelton.optim.lr_scheduler._cyclic import CosineAnnealingWarmRestarts as CosineAnnealingWarmRestarts
from pelton.optim.lr_scheduler._cyclic import CyclicLR as CyclicLR
from pelton.optim.lr_scheduler._cyclic import OneCycleLR as OneCycleLR
from pelton.optim.lr_scheduler._plateau import ReduceLROnPlateau as ReduceLROnPlateau
from pelton.optim.lr_scheduler._scaling import ConstantLR as ConstantLR
from pelton.optim.lr_scheduler._scaling import ExponentialLR as ExponentialLR
from pelton.optim.lr_scheduler._scaling import LambdaLR as LambdaLR
from pelton.optim.lr_scheduler._scaling import LinearLR as LinearLR
from pelton.optim.lr_scheduler._scaling import MultiplicativeLR as MultiplicativeLR
from pelton.optim.lr_scheduler._scaling import MultiStepLR as MultiStepLR
from pelton.optim.lr_scheduler._scaling import PolynomialLR as PolynomialLR
from pelton.optim.lr_scheduler._scaling import StepLR as StepLR

# Its name before PyTorch 2.0, which many programs still derive from.
_LRScheduler = LRScheduler

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
    __getattr__ = _lacking("torch.optim.lr_scheduler")
