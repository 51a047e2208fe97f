"""The loss of a pipeline's whole batch, from the outputs for its parts."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from pelton import _core, nn
from pelton._array.dtypes import cast, int64, widened
from pelton._core import Device, DType, Tensor
from pelton._messages import type_name
from pelton._utils import pytree
from pelton.errors import InvalidValueError
from pelton.nn import functional as F
from pelton.nn._losses import rounded_dtype
from pelton.parallel import _batches
from pelton.parallel._batches import Batch, Part
from pelton.parallel._stages import Called, Grads

LossFunction: TypeAlias = Callable[[Any, Any], Tensor]
# From an output and its target to a term of the whole loss, and the 16-bit dtype to round the sum to, if any.
_Term: TypeAlias = Callable[[Any, Any], tuple[Tensor, DType | None]]

_OVER_CLASSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_OVER_ELEMENTS = (
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.huber_loss, F.kl_div, F.l1_loss, F.mse_loss),
    *(F.smooth_l1_loss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.HuberLoss, nn.KLDivLoss, nn.L1Loss, nn.MSELoss),
    nn.SmoothL1Loss,
)


class Objective:
    """A sum of terms: one for each part, or else a single one, of the joined outputs."""

    def __init__(self, batch: Batch, parts: list[Part], terms: list[_Term]) -> None:
        self.parts, self.needs_all_outputs = parts, len(terms) < len(parts)
        self._terms = zip(terms, batch.split(1) if self.needs_all_outputs else parts, strict=True)
        self._device = batch.device
        self._losses: list[Tensor] = []
        self._dtype: DType | None = None

    def gradients(self, outputs: list[Any], device: Device | None) -> list[Grads]:
        """Computes the next term from the outputs of its parts. Returns the gradients of each output's tensors."""
        term, part = next(self._terms)
        target = part.tree[1] if device is None else _batches.moved(part.tree[1], device)

        def judge(outputs: list[Any]) -> Tensor:
            loss, self._dtype = term(self._joined(outputs) if self.needs_all_outputs else outputs[0], target)
            return loss

        loss, pull = Called(judge, None, False).run_to_train(outputs)
        self._losses.append(Tensor(loss))
        grads = iter(pull([_core.full((), 1, loss.dtype)]))
        return [[next(grads) for _ in pytree.leaves_of_type(Tensor, output)] for output in outputs]

    def loss(self) -> Tensor:
        total = sum(self._losses[1:], self._losses[0])
        return cast(total, self._dtype or total.dtype)

    def _joined(self, outputs: list[Any]) -> Any:
        rows = [part.rows for part in self.parts]
        remedy = "return rows, or give weigh= for a loss that is a mean over them"

        def joined(each: tuple[Any, ...]) -> Any:
            # A stage's device may be unable to slice and join, but the batch's has sliced it.
            whole = _batches.joined("train_step", each, rows, self._device, remedy)
            return whole.to_device(each[0].device) if isinstance(whole, Tensor) else whole

        leaves, structure = _batches.by_leaf("train_step", outputs)
        return pytree.unflatten(structure, map(joined, leaves))


def objective_of(loss_fn: LossFunction, batch: Batch, count: int, weigh: Callable[[Any], Any] | None) -> Objective:
    """For a batch of inputs and targets that goes through in `count` parts."""
    parts = batch.split(count)
    if len(parts) > 1 and (terms := _terms_of_own_loss(loss_fn, parts)):
        return Objective(batch, parts, terms)
    weights = [] if weigh is None else [float(weigh(part.tree[1])) for part in parts]
    if not (total := sum(weights)):
        return Objective(batch, parts, [partial(_scaled, loss_fn, 1.0)])
    # The mean of nothing is NaN, so a part without weight is left out.
    counted = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
    return Objective(batch, [part for part, _ in counted], [partial(_scaled, loss_fn, it / total) for _, it in counted])


def _scaled(loss_fn: LossFunction, share: float, output: Any, target: Any) -> tuple[Tensor, DType | None]:
    loss = loss_fn(output, target)
    if not isinstance(loss, Tensor) or loss.size != 1:
        raise InvalidValueError(f"train_step: loss_fn must give a tensor of one element, not {loss!r}")
    wide = widened(loss)
    return wide.reshape(()) * share, None if wide is loss else loss.dtype


def _terms_of_own_loss(loss_fn: Any, parts: list[Part]) -> list[_Term] | None:
    """None unless it is one of Pelton's losses, and the parts' terms can be weighed before any output is known."""
    targets = [part.tree[1] for part in parts]
    if (found := _unreduced(loss_fn)) is None or not isinstance(targets[0], Tensor) or targets[0].ndim == 0:
        return None
    kind, settings, unreduced = found
    reduction, weights = settings.get("reduction", "mean"), [settings.get("weight"), settings.get("pos_weight")]
    has_labels = kind in _OVER_CLASSES and not targets[0].dtype.is_floating_point
    if kind in _OVER_ELEMENTS and any(getattr(weight, "ndim", 0) >= targets[0].ndim for weight in weights):
        return None  # The weights may have a row for each of the batch's.
    if reduction == "mean" and has_labels:
        total = sum(_weight_of(labels, settings) for labels in targets)
    elif reduction in ("mean", "sum") or (reduction == "batchmean" and kind in (F.kl_div, nn.KLDivLoss)):
        total = 1 if reduction == "sum" else sum(part.rows for part in parts)
    else:
        return None

    def term(output: Any, target: Tensor) -> tuple[Tensor, DType | None]:
        if not isinstance(output, Tensor) or output.shape[:1] != target.shape[:1] or (
            kind in _OVER_ELEMENTS and output.ndim != target.ndim
        ):  # fmt: skip
            raise InvalidValueError(
                f"train_step: the loss needs an output with a row for each of the target's {target.shape}, but got "
                f"{output.shape if isinstance(output, Tensor) else type_name(output)}"
            )
        losses = unreduced(widened(output), target)
        per_row = max(losses.numel() // target.shape[0], 1) if reduction == "mean" and not has_labels else 1
        return losses.sum() / (total * per_row), rounded_dtype(output, target, *weights)

    return [term] * len(parts) if total else None


def _unreduced(loss_fn: Any) -> tuple[Any, dict[str, Any], LossFunction] | None:
    """For one of Pelton's losses: its function or class, its settings, and the same loss without a reduction."""
    known = (*_OVER_CLASSES, *_OVER_ELEMENTS)
    if type(loss_fn) in known and not (loss_fn._hooks or loss_fn._autocast or "forward" in vars(loss_fn)):
        twin = copy.copy(loss_fn)
        twin.reduction = "none"
        return type(loss_fn), vars(loss_fn), twin
    function, settings = loss_fn, {}
    if type(loss_fn) is partial and not loss_fn.args:
        function, settings = loss_fn.func, loss_fn.keywords
    # These older arguments would overrule the reduction.
    if settings.keys() & {"size_average", "reduce"}:
        return None
    return (function, settings, partial(loss_fn, reduction="none")) if any(function is it for it in known) else None


def _weight_of(labels: Tensor, settings: dict[str, Any]) -> float:
    """What the labels add to the divisor of a mean."""
    labels = _core.astype(labels, int64)
    counted = labels != settings.get("ignore_index", -100)
    if (weight := settings.get("weight")) is None:
        return float(counted.sum())
    weight = widened(Tensor(weight)).to_device(labels.device)
    # A label that is out of range is left for the loss to report.
    return float(_core.where(counted, weight[labels.clamp(0, weight.shape[0] - 1)], 0).sum())
