"""ONNX models: run them through ONNX Runtime's interface, or load them as modules and train them."""

from pelton.onnx import backend, training
from pelton.onnx._binding import IOBinding
from pelton.onnx._export import export
from pelton.onnx._install import install_as_onnxruntime
from pelton.onnx._module import OnnxModule, load
from pelton.onnx._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from pelton.onnx._ort_value import OrtDevice, OrtValue, copy_tensors
from pelton.onnx._ports import NodeArg
from pelton.onnx._providers import get_all_providers, get_available_providers, get_device
from pelton.onnx._session import InferenceSession, ModelMetadata, supported_operators
from pelton.onnx._sparse import OrtSparseFormat, SparseTensor

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OnnxModule",
    "OrtDevice",
    "OrtSparseFormat",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "SparseTensor",
    "backend",
    "copy_tensors",
    "export",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install_as_onnxruntime",
    "load",
    "supported_operators",
    "training",
]
