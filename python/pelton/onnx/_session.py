"""Running a model, through ONNX Runtime's interface."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pelton import _core
from pelton._debug.profiler import Profile
from pelton._utils import log
from pelton._utils.caching import cached_property
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError
from pelton.onnx import _providers, _values
from pelton.onnx._binding import IOBinding
from pelton.onnx._device_memory import DeviceTensor
from pelton.onnx._memory import RawTensor
from pelton.onnx._options import (
    EXTERNAL_FOLDER,
    NO_CPU_FALLBACK,
    SAVES_EXTERNAL_DATA,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from pelton.onnx._ort_value import OrtDevice, OrtValue, unwrapped
from pelton.onnx._ports import Inputs, NodeArg
from pelton.onnx._providers import ProviderOptions, Providers
from pelton.onnx._storage import Source, model_bytes, open_model, write_model

_NEVER = _core.OnnxStop()


def supported_operators() -> list[str]:
    """The names of the operators that run. One outside the default domain has its domain in front."""
    return _core.onnx_operators()


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class _Donated:
    """An array that a run may write its results over."""

    array: Any


def _as_value(data: Any, element: str | None, subject: str, share: bool = True) -> Any:
    if isinstance(own := data.array if isinstance(data, _Donated) else unwrapped(data), DeviceTensor):
        if element not in (None, own.element):
            raise DTypeError(f"{subject} is {own.element}, but the model needs {_values.ONNX_NAMES[str(element)]}")
        return own.as_value(isinstance(data, _Donated)) if share else own.as_value().clone()
    if isinstance(data, _Donated):
        if data.array.dtype == element:
            return _core.donate_numpy(data.array, _core.DTYPES[str(element)])
        data = data.array
    if isinstance(data := unwrapped(data), RawTensor) and element in (None, data.element):
        return data.as_value(share)
    array = _values.as_array(data, subject)
    return _values.from_array(array if element is None else _values.converted(array, element, subject), subject, share)


def _given_initializers(options: SessionOptions) -> dict[str, Any]:
    return {
        name: _as_value(value, None, repr(name), share=name not in options._required)
        for name, value in options._initializers.items()
    }


def _check_initializers(model: _core.OnnxModel, options: SessionOptions) -> None:
    missing = options._initializers.keys() - set(model.initializers)
    if unknown := missing & options._required:
        raise InvalidValueError(f"add_external_initializers: the model has no initializers {sorted(unknown)}")
    if missing and (inner := missing.intersection(name for name, _ in model.stored)):
        raise UnsupportedError(f"add_initializer: {sorted(inner)} are not among the main graph's dense initializers")


class InferenceSession:
    """A model that is ready to run. Any number of threads may run it at once.

    The first run compiles it, for all sizes of its inputs.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        options = self._options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise DTypeError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
        if unknown := kwargs.keys() - {"disabled_optimizers", "enable_fallback", "read_config_from_model"}:
            raise DTypeError(f"InferenceSession: unexpected keyword arguments {sorted(unknown)}")
        options._check()
        self._profile = Profile() if options.enable_profiling else None
        self._profile_start = time.time_ns() if options.enable_profiling else 0
        self._obstacle: str | None = None
        self._choose(providers, provider_options)
        folder, initializers = options._entries.get(EXTERNAL_FOLDER), _given_initializers(options)
        model = self._model = open_model(path_or_bytes, folder=folder, initializers=initializers, files=options._files)
        _check_initializers(model, options)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._inputs, self._sizes = Inputs(model.inputs), dict(options._sizes)
        self._outputs = {name: position for position, (name, *_) in enumerate(model.outputs)}
        self._open()
        if options.optimized_model_filepath:
            # Pelton optimizes as it loads, so the best file for it is the model as it is.
            path, external = os.fspath(options.optimized_model_filepath), options._entries.get(SAVES_EXTERNAL_DATA)
            write_model(model.saved(os.path.basename(path), True if external else None), path)

    def _choose(self, providers: Providers, provider_options: ProviderOptions) -> None:
        chosen = _providers.choose(providers or self._options._providers, provider_options)
        if self._options._entries.get(NO_CPU_FALLBACK) == "1" and any(each.name == _providers.CPU for each in chosen):
            raise ExecutionError(f"{NO_CPU_FALLBACK} forbids the CPU, so name only other providers")
        self._providers = chosen

    def _open(self) -> None:
        compiles = self._options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        threads, devices = self._options.intra_op_num_threads or None, [chosen.device for chosen in self._providers]
        allows_bfloat16 = _providers.allows_bfloat16(self._providers)
        self._session = _core.OnnxSession(self._model, compiles, threads, devices, allows_bfloat16)

    # Running.

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays. A sequence is a list, and an empty optional is None."""
        return [_values.to_numpy(value) for value in self._run(output_names, input_feed, run_options)]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """`run`, from and to `OrtValue`s."""
        return [OrtValue._of_output(value) for value in self._run(output_names, input_dict_ort_values, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Writes the outputs into the values of `fetches`, or appends them to it if it is empty."""
        if len(feeds) != len(feed_names) or len(fetches) not in (0, len(fetch_names)):
            raise InvalidValueError("run_with_ortvaluevector: there must be as many values as names")
        feed = dict(zip(feed_names, feeds, strict=True))
        binding = self.io_binding()
        for name, value in feed.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in zip(fetch_names, fetches, strict=False):
            binding.bind_ortvalue_output(name, value)
        devices = dict(zip(fetch_names, fetch_devices or (), strict=False))
        for name in () if fetches else fetch_names:
            device = devices.get(name, OrtDevice())
            binding.bind_output(name, device._type, device._id)
        self.run_with_iobinding(binding, run_options)
        if not fetches:
            made = dict(zip(binding._targets, binding.get_outputs(), strict=True))
            fetches.extend(made[name] for name in fetch_names)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """The same as `OrtValue.ortvalue_from_shape_and_type`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`. A good run has no error."""

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    @cached_property
    def _caches(self) -> list[tuple[str, str]]:
        """Finding them walks the whole graph, and only a binding asks."""
        return self._model.caches

    def io_binding(self) -> IOBinding:
        """A new binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the bound inputs, and leaves the bound outputs in their places."""
        if not iobinding._targets:
            raise InvalidValueError("run_with_iobinding: no output is bound; call bind_output first")
        feed = iobinding._inputs | {name: _Donated(iobinding._inputs[name]) for name in iobinding._donated()}
        on_device = any(iobinding._devices.values())
        iobinding._deliver(self._run(list(iobinding._targets), feed, run_options, on_device))

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None, on_device: bool = False
    ) -> list[Any]:
        if options is not None and not isinstance(options, RunOptions):
            raise DTypeError(f"run_options must be a RunOptions, not {type(options).__name__}")
        positions = self._output_positions(names) if names else None
        if isinstance(feed, Mapping):
            feed = {name: unwrapped(data) for name, data in feed.items()}
        given = self._inputs.feed(feed, _as_value)
        if self._sizes:
            self._check_fixed_sizes(given)
        stop = _NEVER if options is None else options._stop
        if self._profile is None:
            outputs = self._session.run(given, stop, on_device)
        else:
            with self._profile._recording():
                outputs = self._session.run(given, stop, on_device)
        if (obstacle := self._session.obstacle) not in (None, self._obstacle):
            self._obstacle = obstacle
            log.info("onnx", "%s ran node by node: %s", self._model_path or "a model", obstacle)
        return outputs if positions is None else [outputs[position] for position in positions]

    def _output_positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise DTypeError(f"the names of the outputs must be a list, such as [{names!r}]")
        for name in names:
            if name not in self._outputs:
                raise InvalidValueError(f"the model has no output {name!r}; its outputs are {list(self._outputs)}")
        return [self._outputs[name] for name in names]

    def _check_fixed_sizes(self, given: dict[int, Any]) -> None:
        for position, value in given.items():
            name, _, declared, _ = self._inputs.ports[position]
            for size, length in zip(declared or [], _values.describe(value)[1] if declared else (), strict=False):
                if self._sizes.get(size, length) != length:
                    raise InvalidValueError(f"the input {name!r} has {length} for {size!r}, not {self._sizes[size]}")

    # Describing.

    def _describe(self, ports: Sequence[tuple[str, str, Any, bool]], with_default: bool) -> list[NodeArg]:
        return [
            NodeArg(name, declared, [self._sizes.get(size, size) for size in shape or []])
            for name, declared, shape, has_default in ports
            if has_default == with_default
        ]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that no initializer stands in for."""
        return self._describe(self._inputs.ports, False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a run may be given other values for. Before IR version 4, all were listed as inputs."""
        return self._describe(self._inputs.ports, True) if self._model.metadata["ir_version"] >= 4 else []

    def get_outputs(self) -> list[NodeArg]:
        """The outputs. Their shapes are only the file's hints."""
        return self._describe(self._model.outputs, False)

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        about = self._model.metadata
        fields = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")
        return ModelMetadata(*(about[name] for name in fields), dict(about["custom"]))  # type: ignore[call-arg]

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    @property
    def compilations(self) -> int:
        """How often the model has been compiled."""
        return self._session.compilations

    def explain(self) -> str:
        """Whether the latest run was compiled, and if not, why."""
        obstacle = self._session.obstacle
        if obstacle is not None:
            return f"it ran node by node: {obstacle}"
        return "it ran compiled" if self.compilations else "it has not run yet"

    def text(self, optimized: bool = True) -> str:
        """The latest compiled program, before or after the passes."""
        return self._session.text(optimized) or ""

    # Providers.

    def get_providers(self) -> list[str]:
        """The providers in use."""
        return [chosen.name for chosen in self._providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider in use."""
        return {chosen.name: dict(chosen.options) for chosen in self._providers}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Chooses the providers again."""
        self._choose(providers, provider_options)
        self._open()

    @property
    def placement(self) -> dict[str, dict[str, int]]:
        """By device, how many operations of each name the latest run had there."""
        return self._session.placement

    def disable_fallback(self) -> None:
        """Accepted for compatibility: a session never changes its provider by itself."""

    def enable_fallback(self) -> None:
        """Accepted for compatibility: a session never changes its provider by itself."""

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, as `time.time_ns` counts. It is 0 without `enable_profiling`."""
        return self._profile_start

    def end_profiling(self) -> str:
        """Saves the runs since `enable_profiling` as a trace, and gives the file's name, which is empty without one."""
        profile, self._profile = self._profile, None
        if profile is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}.json"
        profile.save(path)
        return path

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as its bytes, since its file may have changed. It is compiled again."""
        providers = [(chosen.name, chosen.options) for chosen in self._providers]
        return vars(self) | {"_model": model_bytes(self._model), "_providers": providers, "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._model = open_model(state["_model"], initializers=_given_initializers(self._options))
        self.set_providers(state["_providers"])
