"""ONNX models: run them through ONNX Runtime's interface, or load them as modules and train them."""

import typing as _typing

from pelton.onnx import backend as backend
from pelton.onnx import training as training
from pelton.onnx._binding import IOBinding as IOBinding
from pelton.onnx._export import export as export
from pelton.onnx._install import install_as_onnxruntime as install_as_onnxruntime
from pelton.onnx._module import OnnxModule as OnnxModule
from pelton.onnx._module import load as load
from pelton.onnx._options import ExecutionMode as ExecutionMode
from pelton.onnx._options import ExecutionOrder as ExecutionOrder
from pelton.onnx._options import GraphOptimizationLevel as GraphOptimizationLevel
from pelton.onnx._options import RunOptions as RunOptions
from pelton.onnx._options import SessionOptions as SessionOptions
from pelton.onnx._ort_value import OrtDevice as OrtDevice
from pelton.onnx._ort_value import OrtValue as OrtValue
from pelton.onnx._ort_value import copy_tensors as copy_tensors
from pelton.onnx._ports import NodeArg as NodeArg
from pelton.onnx._providers import get_all_providers as get_all_providers
from pelton.onnx._providers import get_available_providers as get_available_providers
from pelton.onnx._providers import get_device as get_device
from pelton.onnx._quantize import quantize as quantize
from pelton.onnx._session import InferenceSession as InferenceSession
from pelton.onnx._session import ModelMetadata as ModelMetadata
from pelton.onnx._session import supported_operators as supported_operators
from pelton.onnx._sparse import OrtSparseFormat as OrtSparseFormat
from pelton.onnx._sparse import SparseTensor as SparseTensor

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
