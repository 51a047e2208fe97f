"""Tables of vectors that are read by index."""

from typing import Self

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._array.dtypes import cast, int64, widened
from pelton._core import Device, DType, Tensor
from pelton._state.modes import no_grad
from pelton._utils.lacking import unsupported
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError, UnsupportedError
from pelton.nn import init
from pelton.nn._arguments import check_choice, check_shape
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter
from pelton.nn._quantized import QuantizedWeight


def _row_number(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"embedding: padding_idx {padding_idx} is out of range for a table of {rows} rows")
    return padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor | QuantizedWeight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    Rows that are read and longer than `max_norm` are first shortened, in `weight` itself.
    """
    if isinstance(weight, QuantizedWeight):
        if max_norm is not None:
            raise UnsupportedError("embedding: max_norm changes the table, which a quantized one does not allow")
        return _core.ops.quantized_embedding(weight._matrix(), input)
    if weight.ndim != 2:
        raise InvalidValueError(f"embedding: the weight must be a matrix, but has shape {weight.shape}")
    if sparse:
        raise unsupported("embedding: sparse=True, for a gradient that is not dense,")
    padding = None if padding_idx is None else _row_number(padding_idx, weight.shape[0])
    if max_norm is not None:
        with no_grad():
            rows = _core.ops.embedding(weight, input, None, False)
            weight[as_tensor(input)] = _core.ops.limit_rows(rows, max_norm, norm_type)
    return _core.ops.embedding(weight, input, padding, scale_grad_by_freq)


def _bag_starts(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """Where each bag starts among the flattened indices, and then where the last one ends."""
    if input.ndim == 2 and offsets is None:
        return _core.arange(input.shape[0] + 1) * input.shape[1]
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise InvalidValueError(
            f"embedding_bag: needs a matrix of indices, or a vector with offsets, not shape {input.shape} "
            + ("without offsets" if offsets is None else f"with offsets of shape {offsets.shape}")
        )
    starts = _core.check_indices(offsets, input.shape[0] + 1).astype(int64)
    starts = starts if include_last_offset else _core.concat([starts, _core.full((1,), input.shape[0], int64)], 0)
    is_sound = (starts[1:] >= starts[:-1]) & ((starts[:1] == 0) | (offsets.shape[0] == 0))
    return _core.require(starts, is_sound, "embedding_bag: the offsets must start at 0 and never fall")


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the `embedding` of each bag of indices, without `padding_idx`.

    The bags are the rows of a matrix, or the parts of a vector that start at `offsets`. An empty one gives zeros.
    """
    check_choice("embedding_bag", "mode", mode, ("sum", "mean", "max"))
    starts, indices = _bag_starts(input, offsets, include_last_offset), input.reshape(input.numel())
    rows = widened(embedding(indices, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse))
    if per_sample_weights is not None:
        if mode != "sum":
            raise InvalidValueError(f"embedding_bag: per_sample_weights need the mode 'sum', not {mode!r}")
        check_shape("embedding_bag", "per_sample_weights", per_sample_weights, input.shape)
        rows = rows * per_sample_weights.reshape(indices.shape[0], 1)
    # What belongs to no bag goes into one more, which is then cut off.
    count, width = starts.shape[0] - 1, rows.shape[1]
    bags = _core.searchsorted(starts, _core.arange(indices.shape[0]), True) - 1
    if padding_idx is not None:
        bags = _core.where(indices == _row_number(padding_idx, weight.shape[0]), count, bags)
    sizes = _core.put_along_axis(_core.full((count + 1,), 0, int64), bags, 1, 0, True)[:-1, None]
    if mode == "max":
        return cast(_bag_maxima(rows, bags, sizes), weight.dtype)
    sums = _core.put_along_axis(_core.full((count + 1, width), 0, rows.dtype), bags[:, None], rows, 0, True)[:-1]
    return _core.astype(sums / sizes.clamp(min=1) if mode == "mean" else sums, weight.dtype)


def _bag_maxima(rows: Tensor, bags: Tensor, sizes: Tensor) -> Tensor:
    """Sorts each column by value and then by bag, which brings each bag's maximum to its front."""
    by_value = _core.argsort(rows, 0, True)
    order = _core.take_along_axis(by_value, _core.argsort(_core.take(bags, by_value, 0), 0, False), 0)
    ordered = _core.concat([_core.take_along_axis(rows, order, 0), _core.full((1, rows.shape[1]), 0, rows.dtype)], 0)
    fronts = _core.where(sizes > 0, _core.scan("sum", sizes, 0) - sizes, rows.shape[0])
    return _core.take(ordered, fronts[:, 0], 0)


def _table_shape(layer: str, embeddings: Tensor) -> tuple[int, int]:
    if embeddings.ndim != 2:
        raise InvalidValueError(f"{layer}.from_pretrained: expected a matrix, not shape {embeddings.shape}")
    return embeddings.shape[0], embeddings.shape[1]


class _Table(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else _row_number(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter((num_embeddings, embedding_dim), device, dtype).requires_grad_(not _freeze)
            self.reset_parameters()
        else:
            check_shape(type(self).__name__, "the weight", _weight, (num_embeddings, embedding_dim))
            self.weight = Parameter(_weight.to(device=device, dtype=dtype), not _freeze)

    def reset_parameters(self) -> None:
        """Draws the table from the standard normal distribution, and zeroes the padding row."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0


class Embedding(_Table):
    """A learned table of vectors, read by index. See `functional.embedding` for the options."""

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A table with the given rows, which are not trained unless `freeze` is false."""
        rows, width = _table_shape("Embedding", embeddings)
        return cls(rows, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        options = self._changed(padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, sparse=False)
        return f"{self.num_embeddings}, {self.embedding_dim}{options}"


class EmbeddingBag(_Table):
    """`functional.embedding_bag` with a learned table."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A table with the given rows, which are not trained unless `freeze` is false."""
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, embeddings, include_last_offset, padding_idx
        rows, width = _table_shape("EmbeddingBag", embeddings)
        return cls(rows, width, *options).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return embedding_bag(
            input, self.weight, offsets, *options, per_sample_weights, self.include_last_offset, self.padding_idx
        )

    def extra_repr(self) -> str:
        options = self._changed(max_norm=None, norm_type=2, scale_grad_by_freq=False)
        return (
            f"{self.num_embeddings}, {self.embedding_dim}{options}, mode={self.mode!r}{self._changed(padding_idx=None)}"
        )


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis of int64 zeros, with a one at each index. Without `num_classes` it waits for the largest."""
    tensor = as_tensor(tensor)
    if tensor.dtype.is_floating_point:
        raise DTypeError(f"one_hot: the indices must be integers, not {tensor.dtype.name}; convert with long()")
    if num_classes == -1:
        if 0 in tensor.shape:
            raise InvalidValueError("one_hot: an empty tensor does not tell the number of classes; pass num_classes")
        num_classes = max(int(tensor.max().item()), 0) + 1
    return _core.astype(_core.ops.one_hot(_core.check_indices(tensor, num_classes), num_classes, -1), int64)
