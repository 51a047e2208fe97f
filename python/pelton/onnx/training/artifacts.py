"""Preparing a model for training: the files that `api` starts from."""

import os
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

from pelton import _core
from pelton._io import files
from pelton.errors import DTypeError, UnsupportedError
from pelton.onnx import _values
from pelton.onnx._storage import open_model, write_model
from pelton.onnx.training import _checkpoint
from pelton.onnx.training._checkpoint import Checkpoint, Entry
from pelton.onnx.training._errors import RefusedError, refusing

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(Enum):
    """The loss that is put on a model's output. Each is a mean."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(Enum):
    """AdamW has betas of 0.9 and 0.999, an epsilon of 1e-6 and no weight decay. SGD has no momentum."""

    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: Any,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: LossType | None = None,
    optimizer: OptimType | None = None,
    artifact_directory: files.Path | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: files.Path | bytes | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes training_model.onnx, eval_model.onnx, checkpoint and, given an optimizer, optimizer_model.onnx.

    `model` is a path, an `onnx.ModelProto` or its bytes. The initializers in `requires_grad` and `frozen_params` go to
    the checkpoint, and the others stay in the models. The loss is put on the model's output, or on the first of
    `loss_input_names`. A second name is that of the target, which otherwise is a new input, "labels" or "target".
    Without a loss, the first output is taken for one. Steps also give the values in `additional_output_names`.

    `prefix` goes before each file's name. `nominal_checkpoint` adds a checkpoint that has names but no values.
    """
    if ort_format:
        raise UnsupportedError("generate_artifacts: Pelton neither writes nor reads .ort files; leave out ort_format")
    if custom_op_library is not None:
        raise UnsupportedError("generate_artifacts: Pelton cannot load ONNX Runtime's libraries of custom operators")
    if not isinstance(loss, LossType | None):
        raise RefusedError(
            f"generate_artifacts: the loss must be a LossType, or None if the model has one, not {loss!r}"
        )
    if not isinstance(optimizer, OptimType | None):
        raise DTypeError(f"generate_artifacts: the optimizer must be an OptimType or None, not {optimizer!r}")
    trained, frozen = _names(requires_grad, "requires_grad"), _names(frozen_params, "frozen_params")
    if both := sorted(set(trained) & set(frozen)):
        raise RefusedError(f"generate_artifacts: {both} are in both requires_grad and frozen_params")
    if optimizer is not None and not trained:
        raise RefusedError("generate_artifacts: an optimizer needs parameters; name them in requires_grad")
    folder = "" if artifact_directory is None else files.as_path(artifact_directory, "generate_artifacts")

    base = open_model(model.SerializeToString() if hasattr(model, "SerializeToString") else model, must_run=False)
    parameters = _parameters(base, trained, frozen)
    operands = _names(loss_input_names, "loss_input_names") or [*dict.fromkeys(name for name, *_ in base.outputs)]
    additional = _names(additional_output_names, "additional_output_names")
    if loss is not None and len(operands) > 2:
        raise RefusedError(f"generate_artifacts: a loss cannot take {operands}; choose one with loss_input_names")
    with refusing():
        made = base.training_and_eval_models(set(parameters), loss.name if loss else None, operands, additional)
    # Both models are checked first, so that one which cannot run leaves no files.
    models = dict(zip(["training_model.onnx", "eval_model.onnx"], map(open_model, made), strict=True))

    def path(name: str) -> str:
        return os.path.join(folder, f"{prefix or ''}{name}")

    for name, opened in models.items():
        write_model(opened.saved(os.path.basename(path(name)), None), path(name))
    _checkpoint.write(Checkpoint(parameters), path("checkpoint"))
    if nominal_checkpoint:
        _checkpoint.write(Checkpoint(parameters), path("nominal_checkpoint"), as_nominal=True)
    if optimizer is not None:
        dtype = _core.DTYPES[parameters[trained[0]].data.dtype.name]
        write_model(base.optimizer_model(optimizer is OptimType.AdamW, dtype), path("optimizer_model.onnx"))


def _names(given: Iterable[str] | None, argument: str) -> list[str]:
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = list(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise RefusedError(f"generate_artifacts: {argument} must be a list of names, not {given!r:.100}")


def _parameters(model: _core.OnnxModel, trained: list[str], frozen: list[str]) -> dict[str, Entry]:
    """Frozen names that the model lacks are passed over, since exporters drop and merge such tensors."""
    is_trained = dict.fromkeys(frozen, False) | dict.fromkeys(trained, True)
    stored = dict(model.stored_initializers(set(is_trained)))
    if unknown := [name for name in trained if name not in stored]:
        raise RefusedError(
            f"generate_artifacts: requires_grad names {unknown[:5]}, which are not initializers of the model; "
            f"the first of those are {list(stored)[:5]}, and `pelton inspect` lists all"
        )
    parameters = {
        name: Entry(_values.to_numpy(stored[name]), is_trained[name]) for name in stored if name in is_trained
    }
    for name, entry in parameters.items():
        if (element := entry.data.dtype.name) not in _core.DTYPES:
            raise UnsupportedError(f"generate_artifacts: {name!r} is {element}; leave it out, to keep it in the model")
        if entry.requires_grad and not _core.DTYPES[element].is_floating_point:
            raise RefusedError(f"generate_artifacts: {name!r} is {element}, and so cannot be in requires_grad")
    return parameters
