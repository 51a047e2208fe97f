"""Batches of sequences of different lengths: as lists, padded to one length, or packed for the recurrent layers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pelton import _core
from pelton._array.creation import as_operand
from pelton._array.dtypes import int64
from pelton._core import Tensor
from pelton._tracing.numbers import known
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_choice, check_shape
from pelton.nn._packing import PackedSequence, packed, reordered, rows_or_padding, unpacked

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpack_sequence",
    "unpad_sequence",
]  # fmt: skip


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs (steps, batch, ...), or batch first. With `enforce_sorted`, the sequences must come from the longest."""
    padded, lengths = input.swapaxes(0, 1) if batch_first else input, as_operand(lengths).cpu().astype(int64)
    check_shape("pack_padded_sequence", "lengths", lengths, padded.shape[1:2])
    is_sound = (lengths > 0) & (lengths <= padded.shape[0])
    lengths = _core.require(lengths, is_sound, "pack_padded_sequence: a length must be from 1 to the number of steps")
    if enforce_sorted:
        problem = "pack_padded_sequence: the lengths must not rise; sort the batch, or pass enforce_sorted=False"
        lengths = _core.require(lengths, lengths[1:] <= lengths[:-1], problem)
    order = None if enforce_sorted else _core.argsort(lengths, 0, True)
    sizes = _core.reduce("sum", _core.arange(padded.shape[0])[:, None] < lengths, 1, False)
    sizes = sizes[sizes > 0]
    return PackedSequence(packed(reordered(padded, order, 1), sizes), sizes, order)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undoes `pack_padded_sequence`. Gives the batch, as long as its longest or `total_length`, and the lengths."""
    if total_length is not None and known(lambda: total_length < sequence.batch_sizes.shape[0]):
        raise InvalidValueError(
            f"pad_packed_sequence: total_length={total_length} is less than {sequence.batch_sizes.shape[0]} steps"
        )
    padded, lengths = unpacked(sequence, padding_value, total_length)
    padded = reordered(padded, sequence.unsorted_indices, 1)
    return padded.swapaxes(0, 1) if batch_first else padded, reordered(lengths, sequence.unsorted_indices, 0)


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stacks tensors of (steps, ...) to (steps, batch, ...), or batch first, padded on the "right" or the "left"."""
    check_choice("pad_sequence", "padding_side", padding_side, ("left", "right"))
    sequences = list(sequences)
    if not sequences or not all(sequence.ndim for sequence in sequences):
        raise InvalidValueError("pad_sequence: needs at least one sequence, and an axis of steps in each")
    counts = [sequence.shape[0] for sequence in sequences]
    data, lengths, longest = _core.concat(sequences, 0), as_operand(counts), max(counts)
    steps = _core.arange(longest)[:, None] - (longest - lengths if padding_side == "left" else 0)
    places = _core.where((steps >= 0) & (steps < lengths), _core.scan("sum", lengths, 0) - lengths + steps, -1)
    return rows_or_padding(data, places.swapaxes(0, 1) if batch_first else places, padding_value)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Undoes `pad_sequence`. It waits for `lengths`."""
    batch = padded_sequences if batch_first else padded_sequences.swapaxes(0, 1)
    check_shape("unpad_sequence", "lengths", as_operand(lengths), batch.shape[:1])
    counts = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    return [_core.copy(batch[row, :count]) for row, count in enumerate(counts)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """`pack_padded_sequence` of `pad_sequence`."""
    lengths = [sequence.shape[0] for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undoes `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.utils.rnn")
