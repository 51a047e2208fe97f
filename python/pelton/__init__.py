"""Pelton: a small, fast deep-learning runtime for ordinary machines."""

import os as _os
import typing as _typing

# Imported first, so that its fork hook is registered first and therefore runs last before a fork.
from pelton._utils import lazy as _lazy

# isort: split
from pelton import _core, _tensor_methods, autograd, errors, linalg, providers
from pelton._array.creation import *
from pelton._array.dtypes import *
from pelton._array.elementwise import *
from pelton._array.inspection import *
from pelton._array.manipulation import *
from pelton._array.products import *
from pelton._array.random import *
from pelton._array.reductions import *
from pelton._array.searching import *
from pelton._array.sets import *
from pelton._core import Device, DType, Tensor, Token
from pelton._state.devices import default_device, get_default_device
from pelton._state.modes import autocast, enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from pelton._state.process import (
    build_info,
    empty_cache,
    get_num_threads,
    memory_stats,
    reset_peak_memory,
    set_blocking,
    set_num_threads,
    sync,
)
from pelton.errors import Error
from pelton.providers._registry import devices

_tensor_methods.install()

__version__ = _core.VERSION

# The rest is imported by its first use. A test keeps the two branches equal.
if _typing.TYPE_CHECKING:
    from pelton import distributed as distributed
    from pelton import nn, optim
    from pelton import onnx as onnx
    from pelton import parallel as parallel
    from pelton import sparse as sparse
    from pelton._control_flow import cond, while_loop
    from pelton._debug.anomalies import detect_anomaly
    from pelton._debug.dumps import dump, replay
    from pelton._debug.profiler import Profile, profile
    from pelton._io.serialization import load, save
    from pelton._jit.executable import Executable, live_executables, load_executable
    from pelton._jit.function import jit
    from pelton._jit.sharding import ShardedToken
    from pelton._tracing.callbacks import Spec, host_callback
    from pelton._transforms import checkpoint, grad, value_and_grad, vjp
else:
    __getattr__, __dir__ = _lazy.attach(
        __name__,
        submodules=["distributed", "nn", "onnx", "optim", "parallel", "sparse"],
        members={
            "_control_flow": ["cond", "while_loop"],
            "_debug.anomalies": ["detect_anomaly"],
            "_debug.dumps": ["dump", "replay"],
            "_debug.profiler": ["Profile", "profile"],
            "_io.serialization": ["load", "save"],
            "_jit.executable": ["Executable", "live_executables", "load_executable"],
            "_jit.function": ["jit"],
            "_jit.sharding": ["ShardedToken"],
            "_tracing.callbacks": ["Spec", "host_callback"],
            "_transforms": ["checkpoint", "grad", "value_and_grad", "vjp"],
        },
    )

if _trace_path := _os.environ.get("PELTON_PROFILE"):
    from pelton._debug.profiler import profile_process as _profile_process

    _profile_process(_os.path.abspath(_trace_path))

__all__ = [
    "DType",
    "Device",
    "Error",
    "Executable",
    "Profile",
    "ShardedToken",
    "Spec",
    "Tensor",
    "Token",
    "autocast",
    "autograd",
    "build_info",
    "checkpoint",
    "cond",
    "default_device",
    "detect_anomaly",
    "devices",
    "dump",
    "empty_cache",
    "enable_grad",
    "errors",
    "get_default_device",
    "get_num_threads",
    "grad",
    "host_callback",
    "inference_mode",
    "is_grad_enabled",
    "jit",
    "linalg",
    "live_executables",
    "load",
    "load_executable",
    "memory_stats",
    "nn",
    "no_grad",
    "optim",
    "profile",
    "providers",
    "replay",
    "reset_peak_memory",
    "save",
    "set_blocking",
    "set_grad_enabled",
    "set_num_threads",
    "sync",
    "value_and_grad",
    "vjp",
    "while_loop",
]

# The array namespace.
__all__ += [
    "__array_api_version__",
    "__array_namespace_info__",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "allclose",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "clip",
    "concat",
    "concatenate",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "divide",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "get_rng_state",
    "greater",
    "greater_equal",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isclose",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "manual_seed",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multinomial",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nextafter",
    "nonzero",
    "not_equal",
    "ones",
    "ones_like",
    "outer",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "searchsorted",
    "set_rng_state",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "topk",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]  # fmt: skip
