"""Letting programs that import onnxruntime run on Pelton."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pelton import _core
from pelton._array.generators import manual_seed
from pelton._state.process import build_info, set_num_threads
from pelton.errors import Error, ExecutionError
from pelton.onnx._ort_value import OrtValueVector

# The release whose interface is followed, which is what programs want to know when they look at the version.
_VERSION = "1.32.0"
_EXCEPTIONS = (
    *("DeviceReset", "EngineError", "EPFail", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf"),
    *("ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NotFound", "RuntimeException"),
)
# Pelton has no log of this kind, sends no telemetry, and needs none of CUDA's libraries.
_WITHOUT_EFFECT = (
    *("set_default_logger_callback", "set_default_logger_severity", "set_default_logger_verbosity"),
    *("disable_telemetry_events", "enable_telemetry_events", "preload_dlls"),
)


def install_as_onnxruntime() -> None:
    """Makes a later `import onnxruntime` give Pelton. It raises if the real one has been imported."""
    # The public names are those of the package that imports this module, so they are looked up at the call.
    package = sys.modules["pelton.onnx"]
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present, "InferenceSession", None) is package.InferenceSession:
            return
        raise ExecutionError("install_as_onnxruntime: onnxruntime is imported already; call this before that import")
    names: dict[str, Any] = {name: getattr(package, name) for name in package.__all__}
    names |= dict.fromkeys(_WITHOUT_EFFECT, lambda *_, **__: None)
    names.update(__version__=_VERSION, version=_VERSION, get_version_string=lambda: _VERSION)
    names.update(package_name="onnxruntime", cuda_version="", has_collective_ops=lambda: False)
    names.update(get_build_info=lambda: f"Pelton {_core.VERSION}", print_debug_info=lambda: print(build_info()))
    names.update(set_seed=manual_seed, set_global_thread_pool_sizes=_set_global_thread_pool_sizes)
    inner = dict.fromkeys(_EXCEPTIONS, Error) | {
        "NoSuchFile": FileNotFoundError,
        "NotImplemented": NotImplementedError,
        "OrtValueVector": OrtValueVector,
    }
    _add("onnxruntime", names)
    _add("onnxruntime.capi", {})
    for name in ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"):
        _add(f"onnxruntime.capi.{name}", names | inner)
    for name in ("backend", "training", "training.api", "training.artifacts"):
        sys.modules[f"onnxruntime.{name}"] = sys.modules[f"pelton.onnx.{name}"]


def _set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    if intra_op_num_threads:
        set_num_threads(intra_op_num_threads)


def _add(name: str, contents: dict[str, Any]) -> None:
    module = sys.modules[name] = ModuleType(name, "Pelton, standing in for ONNX Runtime.")
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)
