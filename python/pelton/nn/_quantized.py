"""A matrix that stays in its bits, in the place of a layer's weight."""

from typing import Any

from pelton._core import Device, DType, Tensor, ops
from pelton.nn._module import Module


class QuantizedWeight(Module):
    """What `pelton.quantize` makes of a layer's `weight`. Its buffers are `codes`, `scales` and `zero_points`.

    One more, `scheme`, holds the bits, the block and the number of inputs, so that no state of another scheme loads.

    `functional.linear` and `functional.embedding` take it as a weight, and so do `x @ weight` and `x @ weight.T`.
    Any other use needs `dequantize()`.
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def __init__(self, weight: Tensor, bits: int = 4, block: int = 32) -> None:
        super().__init__()
        parts = ops.quantized_parts.several(weight, bits, block)
        for name, part in zip(("codes", "scales", "zero_points"), parts, strict=True):
            self.register_buffer(name, part)
        self.bits, self.block, self.shape = bits, block, tuple(weight.shape)
        self.register_buffer("scheme", Tensor([bits, block, self.shape[1]]).to(weight.device))

    def _objection(self, name: str, value: Any) -> str | None:
        own = [self.bits, self.block, self.shape[1]]
        if name != "scheme" or value.tolist() == own:
            return None
        return f"has the bits, block and inputs {value.tolist()} in the state, and {own} in the module"

    @property
    def dtype(self) -> DType:
        """That of the numbers that it stands for."""
        return self.scales.dtype

    @property
    def device(self) -> Device:
        """Where its buffers are."""
        return self.scales.device

    @property
    def T(self) -> "_Transposed":
        """The transpose, as the right factor of `@`."""
        return _Transposed(self)

    def dequantize(self) -> Tensor:
        """The numbers that it stands for."""
        return ops.dequantize(self._matrix())

    def _matrix(self) -> tuple[int, int, Tensor, Tensor, Tensor]:
        return self.shape[1], self.bits, self.codes, self.scales, self.zero_points

    def __rmatmul__(self, input: Tensor) -> Tensor:
        return ops.quantized_linear(input, self._matrix(), None, True)

    def extra_repr(self) -> str:
        return self._settings("shape", "bits", "block")


class _Transposed:
    def __init__(self, weight: QuantizedWeight) -> None:
        self._weight = weight

    def __rmatmul__(self, input: Tensor) -> Tensor:
        return ops.quantized_linear(input, self._weight._matrix(), None, False)
