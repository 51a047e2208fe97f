"""A decoder's loss, computed so that memory holds one row's activations and a few positions' logits at a time.

For that the gradients are computed together with the loss. The backward pass then only scales them.
"""

from typing import Any

import numpy as np

from pelton import autograd
from pelton._array.creation import asarray, full_like, zeros
from pelton._array.manipulation import concat
from pelton._core import Tensor
from pelton._state.modes import is_grad_enabled
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError, UnsupportedError
from pelton.text._decoder import Decoder
from pelton.text._sequence import checked_tokens

IGNORED = -100
# The most logits that are held at once.
_CHUNK_LOGITS = 1 << 23


class _Precomputed(autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor | None], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if is_grad_enabled():
            raise UnsupportedError("a language model's loss has no second derivative; call the module for its logits")
        return None, None, *(None if own is None else own * grads[0].astype(own.dtype) for own in ctx.saved_tensors)


def mean_loss(decoder: Decoder, input_ids: Any, attention_mask: Any, labels: Any) -> Tensor:
    if decoder._gives_one:
        raise UnsupportedError("loss: this file gives logits for its last token only; export one that gives them all")
    if is_grad_enabled() and (copies := decoder._beyond_loss()):
        raise UnsupportedError(
            f"loss: the two branches of this merged file do not share their weights, so {copies[:3]} would not train; "
            "use a file that is not merged, such as the model.onnx that `optimum-cli export onnx` writes"
        )
    rows = _rows(decoder, input_ids, attention_mask, labels)
    weights = [weight for weight in decoder.parameters() if weight.requires_grad and is_grad_enabled()]
    count = sum(len(targets) for _, _, targets in rows)
    chunk = max(_CHUNK_LOGITS // (decoder._vocabulary or 1 << 16), 16)
    total, grads = zeros(()), list[Tensor | None]([None] * len(weights))

    def pull(output: Tensor, seed: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Adds to the weights' gradients, and gives those of the others."""
        found = autograd.grad(output, [*weights, *others], seed, allow_unused=True)
        for at, (old, new) in enumerate(zip(grads, found, strict=False)):
            grads[at] = old if new is None else new if old is None else old + new
        return found[len(weights) :]

    for ids, positions, targets in rows:
        hidden = decoder._compiled_hidden(asarray(ids[None]))
        chosen, seeds = hidden[0][asarray(positions)], list[Tensor]()
        for start in range(0, len(targets), chunk):
            part = chosen.detach()[start : start + chunk].clone().requires_grad_(chosen.requires_grad)
            loss = decoder._compiled_loss(part, asarray(targets[start : start + chunk]))
            total = total + loss.detach()
            if loss.requires_grad:
                seeds += pull(loss, full_like(loss, 1 / count), *[part] * part.requires_grad)
        if chosen.requires_grad:
            pull(chosen, concat(seeds))
    result: Tensor = _Precomputed.apply(total / count, grads, *weights)
    return result


def _rows(decoder: Decoder, input_ids: Any, attention_mask: Any, labels: Any) -> list[tuple[Any, Any, Any]]:
    """For each row with a label: its tokens without padding, the positions that predict a label, and those labels."""
    ids = np.asarray(input_ids)
    mask = np.ones_like(ids) if attention_mask is None else np.asarray(attention_mask)
    labels = ids if labels is None else np.asarray(labels)
    if ids.ndim != 2 or not ids.shape == mask.shape == labels.shape:
        shapes = f"{ids.shape}, {mask.shape} and {labels.shape}"
        raise InvalidValueError(
            f"loss: input_ids, attention_mask and labels must be (batch, tokens) alike, not {shapes}"
        )
    if labels.dtype.kind not in "iu":
        raise DTypeError(f"loss: the labels must be integers, not {labels.dtype}")
    rows = []
    for tokens, is_real, wanted in zip(ids, mask != 0, labels.astype(np.int64), strict=True):
        following = wanted[is_real][1:]
        if len(positions := np.flatnonzero(following != IGNORED)):
            read, targets = checked_tokens(decoder, tokens[is_real][: positions[-1] + 1]), following[positions]
            if len(outside := targets[(targets < 0) | (targets >= (decoder._vocabulary or np.inf))]):
                raise OutOfRangeError(f"loss: the label {outside[0]} is neither {IGNORED} nor in the vocabulary")
            rows.append((np.array(read), positions, targets))
    if not rows:
        raise InvalidValueError(f"loss: there is nothing to predict, since each label after a first token is {IGNORED}")
    return rows
