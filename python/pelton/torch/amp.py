"""Mixed precision."""

import functools
import warnings
from typing import TYPE_CHECKING, Any

from pelton._array.dtypes import HALVES, bfloat16, float16
from pelton._core import DType, Tensor, get_autocast
from pelton._state import modes
from pelton._utils import pytree
from pelton._utils.lacking import lacking, small_module
from pelton.optim._scaler import GradScaler
from pelton.providers._registry import gpus

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(modes.autocast):
    """`pelton.autocast`, in bfloat16 for "cpu" and float16 for "cuda". As in PyTorch, it is off without that device."""

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        dtype = dtype or (bfloat16 if device_type == "cpu" else float16)
        has_device = device_type == "cpu" or bool(gpus())
        if enabled and not (has_device and dtype in HALVES):
            warnings.warn(f"autocast is off, since there is none for {dtype} on {device_type!r}", stacklevel=2)
        # A scope for a device that is not there leaves the CPU's as it is.
        chosen = (dtype if enabled and dtype in HALVES else None) if has_device else get_autocast()
        super().__init__(None, chosen, chosen is not None)


def custom_fwd(fwd: Any = None, *, device_type: str = "cuda", cast_inputs: DType | None = None) -> Any:
    """For a `Function`'s forward. Under autocast, `cast_inputs` converts its floats, and turns autocast off within."""
    if fwd is None:
        return functools.partial(custom_fwd, cast_inputs=cast_inputs)

    def converted(value: Any) -> Any:
        return value.to(cast_inputs) if isinstance(value, Tensor) and value.is_floating_point() else value

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        casts = cast_inputs is not None and get_autocast() is not None
        mode = None if casts else get_autocast()
        ctx._autocast = modes.autocast(None, mode, mode is not None)
        return ctx._autocast(fwd)(ctx, *(pytree.map_leaves(converted, args) if casts else args))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str = "cuda") -> Any:
    """For a `Function`'s backward, which then runs in the autocast mode of its `custom_fwd`."""
    if bwd is None:
        return custom_bwd
    return functools.wraps(bwd)(lambda ctx, *grads: ctx._autocast(bwd)(ctx, *grads))


autocast_mode = small_module(
    f"{__name__}.autocast_mode", autocast=autocast, custom_fwd=custom_fwd, custom_bwd=custom_bwd
)
grad_scaler = small_module(f"{__name__}.grad_scaler", GradScaler=GradScaler)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.amp")
