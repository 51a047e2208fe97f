"""PyTorch's names with PyTorch's meanings, on Pelton: `import pelton.torch as torch`. It does not import PyTorch."""

import importlib as _importlib
import math as _math
from typing import Any as _Any

import pelton as _pt
from pelton._array import dtypes as _dtypes
from pelton._array.size import Size as Size
from pelton._dynamo.backend import backend as backend
from pelton._dynamo.warning import FallbackWarning as FallbackWarning
from pelton._utils import lazy as _lazy
from pelton._utils.lacking import lacking as _lacking
from pelton.torch import _functions, _modules, _types
from pelton.torch._settings import *
from pelton.torch._types import Tensor as Tensor
from pelton.torch._types import device as device
from pelton.torch.random import *
from pelton.torch.version import __version__ as __version__

_SAME_AS_PELTONS = (
    "enable_grad finfo get_default_device get_num_threads iinfo inference_mode is_grad_enabled no_grad "
    "set_grad_enabled set_num_threads"
)
_SAME_AS_FUNCTIONALS = (
    "alpha_dropout bilinear celu channel_shuffle conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d cosine_similarity group_norm hardshrink max_pool1d max_pool2d max_pool3d avg_pool1d "
    "adaptive_avg_pool1d pairwise_distance pdist pixel_shuffle pixel_unshuffle prelu rms_norm selu threshold "
    "layer_norm"
)
_SUBMODULES = (
    "_dynamo accelerator amp autograd backends compiler cuda distributed func fx jit linalg mps multiprocessing onnx "
    "testing types version xpu"
)

globals().update(
    _functions.FUNCTIONS | _types.CONSTANTS | _pt._core.DTYPES,
    **{name: getattr(_pt, name) for name in _SAME_AS_PELTONS.split()},
    **{name: getattr(_math, name) for name in ("e", "inf", "nan", "pi")},
    half=_pt.float16,
    float=_pt.float32,
    double=_pt.float64,
    short=_pt.int16,
    int=_pt.int32,
    long=_pt.int64,
    dtype=_pt.DType,
    newaxis=None,
    get_default_dtype=_dtypes.get_default_dtype,
    set_default_dtype=_dtypes.set_default_dtype,
)
_modules.install()

_MEMBERS = {"_compile": ["compile", "cond"], "amp": ["autocast", "GradScaler"]}
_find, __dir__ = _lazy.attach(__name__, [*_SUBMODULES.split(), *_modules.SHARED], _MEMBERS)
_LATER = {*_SUBMODULES.split(), *_modules.SHARED, *(name for names in _MEMBERS.values() for name in names)}
__all__ = [name for name in __dir__() if name[0] != "_"] + ["load", "save"]


def __getattr__(name: str) -> _Any:
    if name in ("load", "save"):
        return getattr(_pt, name)
    if name in _SAME_AS_FUNCTIONALS.split():
        return getattr(_importlib.import_module("pelton.nn.functional"), name)
    return (_find if name in _LATER else _lacking("torch"))(name)
