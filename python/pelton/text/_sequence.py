"""The tokens that a decoder has read, and the cache of their keys and values."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pelton._array.creation import asarray
from pelton._core import Tensor
from pelton._state.devices import default_device
from pelton._state.modes import autocast, no_grad
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError
from pelton.nn import functional as F
from pelton.text._decoder import Decoder

# A prompt is read in pieces of so many tokens, which bounds the memory of their activations.
_PIECE = 256
# A cache grows by so many tokens. Copying it then takes as long as two of those tokens take to read it.
_STEP = 256


class Cache:
    """The keys and values of some rows of tokens, with room for more."""

    def __init__(self, decoder: Decoder, lengths: Sequence[int]) -> None:
        self._decoder, self.lengths = decoder, list(lengths)
        self._tensors, self._capacity = decoder._empty_caches(len(lengths)), 0

    @classmethod
    def joined(cls, rows: Sequence[tuple[Self, int]]) -> Self:
        """A new cache with these rows of others."""
        joined = cls(rows[0][0]._decoder, [cache.lengths[row] for cache, row in rows])
        joined.reserve(max(joined.lengths))
        for place, (cache, row) in enumerate(rows):
            for new, old in zip(joined._tensors, cache._tensors, strict=True):
                new[place, :, joined._span(place)] = old[row, :, cache._span(row)]
        return joined

    def _span(self, row: int) -> slice:
        end = self.lengths[row] if self._decoder._has_buffers else max(self.lengths)
        return slice(end - self.lengths[row], end)

    def reserve(self, tokens: int) -> None:
        if tokens <= self._capacity:
            return
        capacity = min(-(-(tokens + _STEP // 4) // _STEP) * _STEP, self._decoder._context)
        # One tensor at a time, so that the old cache is never held beside all of the new one.
        for position, tensor in enumerate(self._tensors):
            self._tensors[position] = F.pad(tensor, (0, 0, 0, capacity - tensor.shape[2])).contiguous()
        self._capacity = capacity

    def advance(self, tokens: Sequence[Sequence[int]], wanted: int = 1) -> Tensor:
        """Adds as many tokens to each row. The logits after the last `wanted` are `(rows, wanted, vocabulary)`."""
        decoder, held, count = self._decoder, max(self.lengths), len(tokens[0])
        self.reserve(held + count)
        # A buffer's program is the same for all positions, and only a file with two branches asks for a past.
        position, has_past = 0 if decoder._has_buffers else held, held > 0 or not decoder._continues_by_one
        with no_grad(), autocast(enabled=False), default_device(decoder._device):
            ids, lengths = asarray(np.array(tokens)), asarray(np.array(self.lengths))
            logits: Tensor = decoder._compiled_step(ids, lengths, self._tensors, position, wanted, has_past)
        self.lengths = [length + count for length in self.lengths]
        return logits


class TokenSequence:
    """What `LanguageModel.start` gives: a sequence of tokens that grows, and whose `len` is their number.

    One thread at a time may use it.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._cache = decoder, Cache(decoder, [0])
        self._tokens: list[int] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def feed(self, token_ids: Sequence[int] | NDArray[Any] | Tensor) -> Tensor:
        """Appends the tokens, and gives the float32 logits of the next one, of shape `(vocabulary,)`."""
        return self._feed(checked_tokens(self._decoder, token_ids, len(self)))[0]

    def _feed(self, tokens: list[int], wanted: int = 1) -> Tensor:
        """More than one row of logits can be wanted only if the tokens are one piece."""
        # This undoes what an interrupted call has left.
        self._cache.lengths = [len(self)]
        self._cache.reserve(len(self) + len(tokens))
        for piece in self._pieces(tokens):
            logits = self._cache.advance([piece], wanted)
        self._tokens += tokens
        return logits[0]

    def _pieces(self, tokens: list[int]) -> Iterator[list[int]]:
        start, decoder = 0, self._decoder
        while start < len(tokens):
            is_single = decoder._takes_one or (decoder._continues_by_one and len(self) + start > 0)
            count = 1 if is_single else len(tokens) if decoder._continues_by_one else _PIECE
            yield tokens[start : (start := start + count)]

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if not (isinstance(length, int | np.integer) and 0 <= length <= len(self)):
            raise InvalidValueError(f"rewind: the length must be from 0 to {len(self)}, not {length!r}")
        del self._tokens[length:]


def checked_tokens(decoder: Decoder, token_ids: Any, earlier: int = 0) -> list[int]:
    """Refuses what the model cannot take after so many earlier tokens."""
    tokens = np.asarray(token_ids)
    if tokens.ndim != 1 or tokens.size == 0:
        raise InvalidValueError(f"the model needs a list of at least one token, not shape {tokens.shape}")
    if tokens.dtype.kind not in "iu":
        raise DTypeError(f"tokens must be integers, not {tokens.dtype}")
    if len(outside := tokens[(tokens < 0) | (tokens >= (decoder._vocabulary or np.inf))]):
        raise OutOfRangeError(f"the token {outside[0]} is not in the vocabulary of {decoder._vocabulary}")
    if earlier + len(tokens) > decoder._context:
        raise InvalidValueError(
            f"{earlier + len(tokens):,} tokens do not fit in the model's context of {decoder._context:,}"
        )
    return [*map(int, tokens)]
