"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from pelton import _core, providers
from pelton._array import reductions
from pelton._array.dtypes import cast, float16, float32, int32, widened
from pelton._array.elementwise import isfinite
from pelton._control_flow import cond
from pelton._core import Device, Tensor, where
from pelton._messages import type_name
from pelton._state.devices import CPU, moved
from pelton._state.modes import no_grad
from pelton._tracing.numbers import is_number
from pelton.errors import DTypeError, ExecutionError, InvalidValueError
from pelton.optim._optimizer import Optimizer
from pelton.optim._program import Program

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class GradScaler:
    """Multiplies the loss by a large factor, and divides the gradients by it before a step.

    A step whose gradients are not all finite is skipped, and the factor shrinks by `backoff_factor`. After
    `growth_interval` good steps in a row it grows by `growth_factor`. A scaler that is not `enabled` changes nothing,
    and one for a GPU, which is the default, is disabled with a warning where there is none.
    """

    def __init__(
        self,
        device: str | Device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | Device | None):
            raise DTypeError(f"GradScaler: the first argument is a device, such as 'cpu', not {device!r}")
        if enabled and device in (None, "cuda", "gpu") and providers.available() == ["cpu"]:
            warnings.warn("GradScaler is disabled, since there is no GPU; for the CPU, pass 'cpu'", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise InvalidValueError(f"GradScaler: needs {backoff_factor=} to be below 1, and {growth_factor=} above it")
        self._enabled = enabled
        self._growth_factor, self._backoff_factor, self._growth_interval = (
            growth_factor,
            backoff_factor,
            growth_interval,
        )
        self._scale, self._growth_tracker = _core.full((), init_scale, float32, CPU), _core.full((), 0, int32, CPU)
        self._unscale = Program(_unscale)
        # Since the last update, by the optimizer's id: whether its gradients were finite, and whether it has stepped.
        self._checks: dict[int, tuple[Tensor, bool]] = {}

    def scale(self, outputs: Any) -> Any:
        """The tensor times the present factor, or each tensor of a list, tuple or other iterable."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            product = outputs * moved(self._scale, outputs.device)
            # As in PyTorch, a half-precision loss becomes float32, in which it does not overflow.
            return cast(product, outputs.dtype) if outputs.ndim and outputs.dtype.is_floating_point else product
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise DTypeError(f"GradScaler: can scale a tensor or an iterable of them, not {type_name(outputs)}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimizer's gradients by the factor now, as is needed to clip them. `step` then does not."""
        if not self._enabled:
            return
        if id(optimizer) in self._checks:
            raise self._needs_update("unscale_", optimizer)
        grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        if not grads:
            raise ExecutionError("GradScaler: the optimizer has no gradients; call scale(loss).backward() first")
        if any(grad.dtype is float16 for grad in grads):
            raise InvalidValueError("GradScaler: cannot unscale float16 gradients; use float32 weights under autocast")
        (are_finite,) = self._unscale([self._scale, *grads])
        self._checks[id(optimizer)] = are_finite, False

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients and, if they are all finite, returns `optimizer.step(*args, **kwargs)`.

        It waits for the gradients to know that. In a compiled function it is a branch instead, and returns None.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise ExecutionError("GradScaler: a step cannot have a closure, whose gradients would not be unscaled")
        if id(optimizer) not in self._checks:
            self.unscale_(optimizer)
        elif self._checks[id(optimizer)][1]:
            raise self._needs_update("step", optimizer)
        # If this step raises, the next one must not take its gradients to be unscaled.
        are_finite, _ = self._checks.pop(id(optimizer))
        result = None
        if _core.is_tracing():
            cond(are_finite, lambda: (optimizer.step(*args, **kwargs), None)[1], lambda: None)
        elif are_finite:
            result = optimizer.step(*args, **kwargs)
        self._checks[id(optimizer)] = are_finite, True
        return result

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends an iteration, after the steps of all optimizers: adapts the factor, or sets it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            if not (math.prod(new_scale.shape) == 1 if isinstance(new_scale, Tensor) else is_number(new_scale)):
                raise InvalidValueError(f"GradScaler: new_scale must be one number, not {new_scale!r}")
            self._scale.copy_(new_scale.reshape(()) if isinstance(new_scale, Tensor) else new_scale)
        elif not self._checks:
            raise ExecutionError("GradScaler: update() must follow a step()")
        else:
            is_good = reductions.all(_core.concat([are_finite[None] for are_finite, _ in self._checks.values()], 0))
            streak = where(is_good, self._growth_tracker + 1, 0)
            is_due, grown = cast(streak, float32) == self._growth_interval, self._scale * self._growth_factor
            kept = where(is_due & isfinite(grown), grown, self._scale)
            self._scale.copy_(where(is_good, kept, self._scale * self._backoff_factor))
            self._growth_tracker.copy_(where(is_due, 0, streak))
        self._checks.clear()

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._enabled

    def get_scale(self) -> float:
        """The present factor, or 1 if it is disabled. It waits."""
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the factor is multiplied by after `growth_interval` good steps."""
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """See `get_growth_factor`."""
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        """What the factor is multiplied by after a skipped step."""
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """See `get_backoff_factor`."""
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        """How many good steps in a row make the factor grow."""
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """See `get_growth_interval`."""
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        """The factor, the settings and the count of good steps, as numbers. It is empty if the scaler is disabled."""
        if not self._enabled:
            return {}
        settings = {key: getattr(self, f"_{key}") for key in _SETTINGS}
        return {"scale": self.get_scale(), **settings, "_growth_tracker": self._growth_tracker.item()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave. A disabled scaler ignores it."""
        if not self._enabled:
            return
        if missing := [key for key in ("scale", *_SETTINGS, "_growth_tracker") if key not in state_dict]:
            raise ExecutionError(f"GradScaler: the state_dict lacks {missing}; was it saved from a disabled scaler?")
        self._scale.copy_(state_dict["scale"])
        self._growth_tracker.copy_(state_dict["_growth_tracker"])
        vars(self).update({f"_{key}": state_dict[key] for key in _SETTINGS})

    def _needs_update(self, method: str, optimizer: Optimizer) -> ExecutionError:
        earlier = "step" if self._checks[id(optimizer)][1] else "unscale_"
        return ExecutionError(f"GradScaler: {method}() cannot follow {earlier}() on one optimizer before update()")


def _unscale(tensors: list[Tensor]) -> list[Tensor]:
    """Divides the gradients by the scale, which comes first, and tells whether they were all finite."""
    scale, *grads = tensors
    # Zero times a number is zero, unless that is an infinity or NaN.
    residues = [moved(cast(reductions.sum(grad * 0), float32), CPU)[None] for grad in grads]
    for grad in grads:
        grad.copy_(widened(grad) * moved(1 / scale, grad.device))
    return [reductions.sum(_core.concat(residues, 0)) == 0]
