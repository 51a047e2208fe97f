"""Dense layers and tables."""

from typing import Self

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._array.dtypes import int64
from pelton._core import Device, DType, Tensor
from pelton._state.modes import no_grad
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError, UnsupportedError
from pelton.nn import _adapters, init
from pelton.nn._arguments import check_shape
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter
from pelton.nn._quantized import QuantizedWeight


def linear(input: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, over the last axis. A vector as the weight removes that axis. The bias broadcasts."""
    if type(weight) is QuantizedWeight:
        return _core.ops.quantized_linear(input, weight._matrix(), bias, False)
    return _core.ops.linear(input, weight, bias)


class Linear(Module):
    """A learned affine map of the last axis. The weight is (out_features, in_features)."""

    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter((out_features, in_features), device, dtype)
        self.register_parameter("bias", new_parameter((out_features,), device, dtype) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly within `1 / sqrt(in_features)`."""
        init._reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        output = linear(input, self.weight, self.bias)
        if not self._lora_scales:
            return output
        down, up = _adapters.factors(self, "weight")
        return output + linear(linear(input, down), up)

    def _matrices(self) -> list[_adapters.Matrix]:
        return _adapters.matrices(self, "weight")

    def extra_repr(self) -> str:
        return f"{self._settings('in_features', 'out_features')}, bias={self.bias is not None}"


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
        raise UnsupportedError("embedding: gradients are always dense; pass sparse=False")
    padding = None if padding_idx is None else _row_number(padding_idx, weight.shape[0])
    if max_norm is not None:
        with no_grad():
            rows = _core.ops.embedding(weight, input, None, False)
            weight[as_tensor(input)] = _core.ops.limit_rows(rows, max_norm, norm_type)
    return _core.ops.embedding(weight, input, padding, scale_grad_by_freq)


class Embedding(Module):
    """A learned table of vectors, read by index. See `functional.embedding` for the options."""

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
            check_shape("Embedding", "the weight", _weight, (num_embeddings, embedding_dim))
            self.weight = Parameter(_weight.to(device=device, dtype=dtype), not _freeze)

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
        if embeddings.ndim != 2:
            raise InvalidValueError(f"Embedding.from_pretrained: expected a matrix, not shape {embeddings.shape}")
        rows, width = embeddings.shape
        return cls(rows, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    def reset_parameters(self) -> None:
        """Draws the table from the standard normal distribution, and zeroes the padding row."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        options = self._changed(padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, sparse=False)
        return f"{self.num_embeddings}, {self.embedding_dim}{options}"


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
