"""Quantizing a model's file."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from pelton import _core
from pelton._io import files
from pelton._messages import type_name
from pelton.errors import DTypeError, Error, InvalidValueError
from pelton.onnx._session import InferenceSession
from pelton.onnx._storage import Source, open_model, write_model

Feeds: TypeAlias = Iterable[Mapping[str, Any]]


def quantize(
    source: Source, target: files.Path, bits: int = 8, block: int = 32, calibration: Feeds | None = None
) -> None:
    """Writes a model with quantized weights, atomically. It runs in Pelton and in ONNX Runtime.

    Matrices keep 2, 4 or 8 bits for each number, with a scale for each `block`, and filters keep 8. `calibration` is
    some typical feeds, each as `InferenceSession.run` takes it. With those, activations get 8 bits too, in QDQ form.
    """
    write_quantized(open_model(source), files.as_path(target, "quantize"), bits, block, calibration, lambda *_: None)


def write_quantized(
    model: _core.OnnxModel,
    target: str,
    bits: int,
    block: int,
    calibration: Feeds | None,
    progress: Callable[[str, float], object],
) -> None:
    for name, count in {"bits": bits, "block": block}.items():
        if not isinstance(count, int | np.integer) or not 0 < count < 2**31:
            raise InvalidValueError(f"quantize: {name} must be a whole number above 0, not {count!r}")
    ranges = None if calibration is None else _ranges(model, calibration)
    try:
        quantized = model.quantized(bits, block, ranges, progress)
    except Error as error:
        raise type(error)(f"cannot quantize the model: {error}") from None
    write_model(quantized.saved(os.path.basename(target), None), target)


def _ranges(model: _core.OnnxModel, feeds: Feeds) -> dict[str, list[float]]:
    """The least and the greatest number of each activation, over all feeds."""
    names = model.values_to_calibrate()
    if not names:
        return {}
    session = InferenceSession(model.giving(names))
    unneeded = {name for name, *_ in model.inputs} - {name for name, *_ in session._model.inputs}
    lows, highs, count = np.zeros(len(names)), np.zeros(len(names)), 0
    for feed in [feeds] if isinstance(feeds, Mapping) else feeds:
        if not isinstance(feed, Mapping):
            raise DTypeError(
                f"quantize: a calibration feed is a dict from input names to arrays, not {type_name(feed)}"
            )
        values = session.run(names, {name: value for name, value in feed.items() if name not in unneeded})
        lows = np.minimum(lows, [value.min(initial=0) for value in values])
        highs = np.maximum(highs, [value.max(initial=0) for value in values])
        count += 1
    if not count:
        raise InvalidValueError(
            "quantize: calibration has no feeds; give at least one, or None to quantize only weights"
        )
    return {name: [low, high] for name, low, high in zip(names, lows, highs, strict=True)}
