"""What an optimizer of your own imports, and the hooks for all optimizers."""

from typing import TYPE_CHECKING, Any, TypeAlias

from pelton._utils.lacking import lacking
from pelton.optim._hooks import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from pelton.optim._optimizer import Optimizer, Params, required

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook", "required"]

ParamsT: TypeAlias = Params
StateDict: TypeAlias = dict[str, Any]

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.optim.optimizer")
