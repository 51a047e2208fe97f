"""Dense layers."""

import math

from pelton import _core
from pelton._core import Device, DType, Tensor
from pelton.errors import InvalidValueError
from pelton.nn import _adapters, init
from pelton.nn._arguments import check_positive, check_shape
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


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[i] @ input2 + bias[i]` for each output `i`, over the last axes."""
    if weight.ndim != 3:
        raise InvalidValueError(f"bilinear: the weight must be (outputs, in1, in2), but has shape {weight.shape}")
    (outputs, first, second), batch = weight.shape, input1.shape[:-1]
    check_shape("bilinear", "input1", input1, (*batch, first))
    check_shape("bilinear", "input2", input2, (*batch, second))
    halfway = linear(input2, weight.reshape(outputs * first, second)).reshape(*batch, outputs, first)
    output = (halfway @ input1[..., None])[..., 0]
    return output if bias is None else output + bias.astype(output.dtype)


class Bilinear(Module):
    """`functional.bilinear` with a learned weight and bias."""

    bias: Parameter | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_positive("Bilinear", in1_features=in1_features)
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = new_parameter((out_features, in1_features, in2_features), device, dtype)
        self.register_parameter("bias", new_parameter((out_features,), device, dtype) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly within `1 / sqrt(in1_features)`."""
        bound = 1 / math.sqrt(self.in1_features)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self._settings('in1_features', 'in2_features', 'out_features')}, bias={self.bias is not None}"
