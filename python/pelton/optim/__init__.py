"""Optimizers and learning-rate schedules, with PyTorch's arguments, results and `state_dict` layout."""

from pelton.optim import lr_scheduler
from pelton.optim._adam import Adam, AdamW
from pelton.optim._optimizer import Optimizer
from pelton.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]
