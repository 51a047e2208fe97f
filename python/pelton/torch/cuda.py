"""The GPUs of the best provider that has any, whether that is CUDA or not."""

import functools
from typing import TYPE_CHECKING, Any

import pelton as pt
from pelton._utils.lacking import lacking, small_module
from pelton.providers._registry import choose_gpu, gpu_device, gpus
from pelton.torch import _types
from pelton.torch import amp as _amp

OutOfMemoryError = pt.errors.OutOfMemoryError
empty_cache, get_rng_state, set_rng_state = pt.empty_cache, pt.get_rng_state, pt.set_rng_state
globals().update(_types.typed_tensors("torch.cuda"))


def is_available() -> bool:
    """Whether a provider has a GPU."""
    return bool(gpus())


def device_count() -> int:
    """The number of GPUs."""
    return len(gpus())


def current_device() -> int:
    """The index of the GPU that "cuda" names."""
    return gpu_device().index


def set_device(device: Any) -> None:
    """Makes "cuda" name this GPU."""
    choose_gpu(_types.device(device).index)


def get_device_name(device: Any = None) -> str:
    """What the provider calls a GPU."""
    found: pt.Device = gpu_device() if device is None else _types.device(device)
    return pt.providers.get(found.type).descriptions[found.index]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Every provider of GPUs has bfloat16."""
    return is_available()


def synchronize(device: Any = None) -> None:
    """Waits for the work on a GPU; by default, for all work."""
    pt.sync(None if device is None else _types.device(device))


def manual_seed(seed: int) -> None:
    """All devices draw from one stream, so where there is a GPU this is `torch.manual_seed`."""
    if is_available():
        pt.manual_seed(seed)


def _autocast(enabled: bool = True, dtype: pt.DType = pt.float16, cache_enabled: bool = True) -> Any:
    return _amp.autocast("cuda", dtype, enabled)


manual_seed_all = manual_seed
amp = small_module(
    f"{__name__}.amp",
    autocast=_autocast,
    custom_fwd=_amp.custom_fwd,
    custom_bwd=_amp.custom_bwd,
    GradScaler=functools.partial(_amp.GradScaler, "cuda"),
)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.cuda")
