"""Optimizers and learning-rate schedules, with PyTorch's arguments, results and `state_dict` layout."""

import typing as _typing

from pelton._utils.lacking import lacking as _lacking
from pelton._utils.lacking import small_module as _small_module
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
        _small_module(f"{__name__}.{_kind.__name__.lower()}", **{_kind.__name__: _kind})
