"""The options of a session and of a run, as ONNX Runtime has them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from pelton import _core
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError

EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
SAVES_EXTERNAL_DATA = "session.optimized_model_external_initializers_file_name"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"

_OFF, _UNSET = ("0",), ("",)
# The entries that would change results, devices or files in a way that Pelton does not offer, each with the values that
# ask for nothing of the kind. ONNX Runtime's other entries tune its memory, threads, logs and rewrites.
_REFUSED_ENTRIES = {
    "ep.context_enable": _OFF,
    "mlas.enable_gemm_fastmath_arm64_bfloat16": _OFF,
    "mlas.use_lut_gemm": _OFF,
    "optimization.enable_cast_chain_elimination": _OFF,
    "optimization.enable_gelu_approximation": _OFF,
    "session.compile_only": _OFF,
    "session.enable_dq_matmulnbits_fusion": _OFF,
    "session.enable_quant_qdq_cleanup": _OFF,
    "session.gqa_value_layout": ("BNSH",),
    "session.layer_assignment_settings": _UNSET,
    "session.load_model_format": ("ONNX", ""),
    "session.max_shape_override": _UNSET,
    "session.name_based_layer_assignment": _UNSET,
    "session.node_partition_config_file": _UNSET,
    "session.qdq_matmulnbits_accuracy_level": ("0", "1"),
    "session.resource_cuda_partitioning_settings": _UNSET,
    "session.save_model_format": ("ONNX", ""),
    "session.set_denormal_as_zero": _OFF,
    "session.strict_shape_type_inference": _OFF,
}


class GraphOptimizationLevel(IntEnum):
    """With `ORT_DISABLE_ALL` a model runs node by node. At any other level it is compiled."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted for compatibility. Threads always share the work within each node."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Accepted for compatibility."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """`intra_op_num_threads` and `graph_optimization_level` take effect. Those that tune ONNX Runtime's own memory,
    logging and scheduling are accepted, and have no bearing on results."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    # The names of those that `add_external_initializers` was given.
    _required: set[str] = field(default_factory=set, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, dict[str, Any]]] = field(default_factory=list, init=False, repr=False)
    _is_cancelled: bool = field(default=False, init=False, repr=False)

    def _check(self) -> None:
        """Refuses what a session could not honour."""
        if not isinstance(threads := self.intra_op_num_threads, int) or threads < 0:
            raise InvalidValueError(f"intra_op_num_threads must be 0, for all, or a count, not {threads!r}")
        for key, value in self._entries.items():
            if value not in _REFUSED_ENTRIES.get(key, (value,)):
                raise UnsupportedError(f"Pelton cannot honour the configuration entry {key}={value!r}; leave it out")
        format_is_open = not self._entries.get("session.save_model_format")
        if format_is_open and os.fspath(self.optimized_model_filepath or "").lower().endswith(".ort"):
            raise UnsupportedError("Pelton does not write the .ort format; end optimized_model_filepath with .onnx")
        if self._is_cancelled:
            raise ExecutionError("loading was cancelled by set_load_cancellation_flag")

    def add_session_config_entry(self, key: str, value: str) -> None:
        """A session honours or refuses each entry that could change a result or a device."""
        if not isinstance(key, str) or not isinstance(value, str):
            raise DTypeError(f"a configuration entry is a pair of strings, not {key!r} and {value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What `add_session_config_entry` was given."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the open sizes that have this name."""
        self._sizes[name] = size

    def add_initializer(self, name: str, value: Any) -> None:
        """Uses an `OrtValue` in place of the initializer with this name. Each run reads what it holds then."""
        self._initializers[name] = value
        self._required.discard(name)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Uses copies of the values for initializers that the model must have. Their external data need not exist."""
        if len(names) != len(values):
            raise InvalidValueError(f"{len(names)} names do not suit {len(values)} values")
        self._initializers.update(zip(names, values, strict=True))
        self._required.update(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Uses the first bytes of each buffer in place of the file of external data with that name."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidValueError(f"{len(names)} names do not suit {len(buffers)} buffers and {len(lengths)} lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            if not 0 <= length <= len(contents := bytes(memoryview(buffer))):
                raise InvalidValueError(f"the buffer for {name!r} has {len(contents)} bytes, not {length}")
            self._files[os.fspath(name)] = contents[:length]

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        """Adds a provider for the sessions that are given none of their own."""
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        """Whether `add_provider` has been called."""
        return bool(self._providers)

    def set_load_cancellation_flag(self, is_set: bool) -> None:
        """While it is set, making a session with these options raises."""
        self._is_cancelled = bool(is_set)

    def register_custom_ops_library(self, path: str) -> None:
        """Always refused."""
        raise UnsupportedError(f"{path!r} is built for ONNX Runtime's C interface, which Pelton does not have")


@dataclass(slots=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that have these options."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    _stop: _core.OnnxStop = field(default_factory=_core.OnnxStop, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Setting it, from any thread, ends the runs that have these options with an error."""
        return self._stop.is_set

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._stop.is_set = bool(is_set)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Accepted for compatibility. ONNX Runtime's entries for a run have no bearing on its results."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """What `add_run_config_entry` was given."""
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise ExecutionError(f"there is no configuration entry {key!r}")
    return entries[key]
