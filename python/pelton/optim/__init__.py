"""Optimizers and learning-rate schedules, with PyTorch's arguments, results and `state_dict` layout."""

import sys as _sys
import types as _types
import typing as _typing

from pelton._utils.lacking import lacking as _lacking
from pelton.optim import lr_scheduler, optimizer, swa_utils
from pelton.optim._adafactor import Adafactor
from pelton.optim._adam import Adam, AdamW
from pelton.optim._adam_variants import Adamax, NAdam, RAdam
from pelton.optim._asgd import ASGD
from pelton.optim._lbfgs import LBFGS
from pelton.optim._muon import Muon
from pelton.optim._optimizer import Optimizer
from pelton.optim._rprop import Rprop
from pelton.optim._sgd import SGD
from pelton.optim._squares import Adadelta, Adagrad, RMSprop

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "lr_scheduler", "optimizer", "swa_utils",
]  # fmt: skip

if not _typing.TYPE_CHECKING:
    __getattr__ = _lacking("torch.optim")

    # PyTorch has a module for each of these, and programs write `from torch.optim.adamw import AdamW`.
    for _kind in (ASGD, LBFGS, SGD, Adadelta, Adagrad, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Rprop):
        _module = _types.ModuleType(f"{__name__}.{_kind.__name__.lower()}")
        vars(_module).update({_kind.__name__: _kind, "__getattr__": _lacking(f"torch.optim.{_kind.__name__.lower()}")})
        _sys.modules[_module.__name__] = _module
