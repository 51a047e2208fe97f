"""Pelton: a small, fast deep-learning runtime for ordinary machines."""

import os as _os
import typing as _typing

# Imported first, so that its fork hook is registered first and therefore runs last before a fork.
from pelton._utils import lazy as _lazy

# isort: split
from pelton import _core, _tensor_methods
from pelton import autograd as autograd
from pelton import errors as errors
from pelton import linalg as linalg
from pelton import providers as providers
from pelton._array.creation import *
from pelton._array.dtypes import *
from pelton._array.elementwise import *
from pelton._array.generators import *
from pelton._array.inspection import *
from pelton._array.manipulation import *
from pelton._array.products import *
from pelton._array.random import *
from pelton._array.reductions import *
from pelton._array.searching import *
from pelton._array.sets import *
from pelton._core import Device as Device
from pelton._core import DType as DType
from pelton._core import Tensor as Tensor
from pelton._core import Token as Token
from pelton._state.devices import default_device as default_device
from pelton._state.devices import get_default_device as get_default_device
from pelton._state.modes import autocast as autocast
from pelton._state.modes import enable_grad as enable_grad
from pelton._state.modes import inference_mode as inference_mode
from pelton._state.modes import is_grad_enabled as is_grad_enabled
from pelton._state.modes import no_grad as no_grad
from pelton._state.modes import set_grad_enabled as set_grad_enabled
from pelton._state.process import build_info as build_info
from pelton._state.process import empty_cache as empty_cache
from pelton._state.process import get_num_threads as get_num_threads
from pelton._state.process import memory_stats as memory_stats
from pelton._state.process import reset_peak_memory as reset_peak_memory
from pelton._state.process import set_blocking as set_blocking
from pelton._state.process import set_num_threads as set_num_threads
from pelton._state.process import sync as sync
from pelton.errors import Error as Error
from pelton.providers._registry import devices as devices

_tensor_methods.install()

__version__ = _core.VERSION

# The rest is imported by its first use. A test keeps the two branches equal.
if _typing.TYPE_CHECKING:
    from pelton import distributed as distributed
    from pelton import distributions as distributions
    from pelton import nn as nn
    from pelton import onnx as onnx
    from pelton import optim as optim
    from pelton import parallel as parallel
    from pelton import sparse as sparse
    from pelton import special as special
    from pelton import text as text
    from pelton import utils as utils
    from pelton._control_flow import cond as cond
    from pelton._control_flow import while_loop as while_loop
    from pelton._debug.anomalies import detect_anomaly as detect_anomaly
    from pelton._debug.dumps import dump as dump
    from pelton._debug.dumps import replay as replay
    from pelton._debug.profiler import Profile as Profile
    from pelton._debug.profiler import profile as profile
    from pelton._io.serialization import load as load
    from pelton._io.serialization import save as save
    from pelton._jit.executable import Executable as Executable
    from pelton._jit.executable import live_executables as live_executables
    from pelton._jit.executable import load_executable as load_executable
    from pelton._jit.function import jit as jit
    from pelton._jit.sharding import ShardedToken as ShardedToken
    from pelton._lora import add_lora as add_lora
    from pelton._quantize import QuantizedWeight as QuantizedWeight
    from pelton._quantize import quantize as quantize
    from pelton._tracing.callbacks import Spec as Spec
    from pelton._tracing.callbacks import host_callback as host_callback
    from pelton._transforms import checkpoint as checkpoint
    from pelton._transforms import grad as grad
    from pelton._transforms import value_and_grad as value_and_grad
    from pelton._transforms import vjp as vjp
else:
    __getattr__, __dir__ = _lazy.attach(
        __name__,
        submodules=[
            "distributed",
            "distributions",
            "nn",
            "onnx",
            "optim",
            "parallel",
            "sparse",
            "special",
            "text",
            "utils",
        ],
        members={
            "_control_flow": ["cond", "while_loop"],
            "_debug.anomalies": ["detect_anomaly"],
            "_debug.dumps": ["dump", "replay"],
            "_debug.profiler": ["Profile", "profile"],
            "_io.serialization": ["load", "save"],
            "_jit.executable": ["Executable", "live_executables", "load_executable"],
            "_jit.function": ["jit"],
            "_jit.sharding": ["ShardedToken"],
            "_lora": ["add_lora"],
            "_quantize": ["QuantizedWeight", "quantize"],
            "_tracing.callbacks": ["Spec", "host_callback"],
            "_transforms": ["checkpoint", "grad", "value_and_grad", "vjp"],
        },
    )
    # Type checkers take `*` and `X as X` for exports. Programs get the same names as `__all__`, but for the
    # subpackages that `from pelton import *` should not have to load.
    _unlisted = {"distributed", "distributions", "onnx", "parallel", "sparse", "special", "text", "utils"}
    __all__ = sorted({name for name in __dir__() if name[0] != "_"} - _unlisted)
    __all__ += ["__array_api_version__", "__array_namespace_info__"]

if _trace_path := _os.environ.get("PELTON_PROFILE"):
    from pelton._debug.profiler import profile_process as _profile_process

    _profile_process(_os.path.abspath(_trace_path))
