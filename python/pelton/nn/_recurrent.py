"""Recurrent layers and their cells."""

import math
from collections.abc import Sequence
from typing import Any

from pelton._core import Device, DType, Tensor, ops
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import init
from pelton.nn._arguments import check_choice, check_positive, check_probability, check_shape
from pelton.nn._module import Module
from pelton.nn._packing import PackedSequence, packed, reordered, unpacked
from pelton.nn._parameter import new_parameter

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "LSTM": 4, "GRU": 3}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Module):
    mode = "RNN_TANH"

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        check_positive(type(self).__name__, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(
        self, suffix: str, inputs: int, outputs: int, device: Device | str | None, dtype: DType | None
    ) -> None:
        rows = _GATES[self.mode] * self.hidden_size
        for source, columns in [("ih", inputs), ("hh", outputs)]:
            self.register_parameter(f"weight_{source}{suffix}", new_parameter((rows, columns), device, dtype))
        for source in ("ih", "hh"):
            self.register_parameter(
                f"bias_{source}{suffix}", new_parameter((rows,), device, dtype) if self.bias else None
            )

    def reset_parameters(self) -> None:
        """Draws all parameters uniformly within `1 / sqrt(hidden_size)`."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _weights(self, suffix: str) -> list[Tensor | None]:
        return [getattr(self, name + suffix, None) for name in _WEIGHTS]

    def _state(self, hx: Any) -> tuple[Tensor, ...]:
        if hx is None:
            return ()
        paired = self.mode == "LSTM"
        state = tuple(hx) if paired and isinstance(hx, tuple | list) else (hx,)
        if len(state) != 1 + paired or not all(isinstance(part, Tensor) for part in state):
            expected = "a pair of tensors (h, c)" if paired else "one tensor"
            raise DTypeError(f"{type(self).__name__}: hx must be {expected}")
        return state


class _Cell(_Recurrent):
    weight_hh: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, from one step of input. The state starts at zero."""
        state = ops.recurrent_cell.several(type(self).__name__, self.mode, input, self._state(hx), self._weights(""))
        return tuple(state) if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}{self._changed(bias=True)}"


class RNNCell(_Cell):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        check_choice("RNNCell", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.mode, self.nonlinearity = f"RNN_{nonlinearity.upper()}", nonlinearity

    def extra_repr(self) -> str:
        return super().extra_repr() + self._changed(nonlinearity="tanh")


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    mode = "LSTM"


class GRUCell(_Cell):
    """One step of `GRU`."""

    mode = "GRU"


def _in_order(state: Tensor, order: Tensor | None) -> Tensor:
    if order is not None:
        check_shape("packed sequences", "the state", state, (*state.shape[:1], order.shape[0], *state.shape[-1:]))
    return reordered(state, order, 1)


class _Layers(_Recurrent):
    weight_hh_l0: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        check_positive(name, num_layers=num_layers)
        check_probability(name, "dropout", dropout)
        if not 0 <= proj_size < hidden_size:
            raise InvalidValueError(
                f"{name}: proj_size must be from 0 to below hidden_size={hidden_size}, not {proj_size}"
            )
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        outputs = proj_size or hidden_size
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                self._add_weights(suffix, outputs * len(suffixes) if layer else input_size, outputs, device, dtype)
                if proj_size:
                    self.register_parameter(
                        f"weight_hr{suffix}", new_parameter((proj_size, hidden_size), device, dtype)
                    )
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def flatten_parameters(self) -> None:
        """Nothing needs doing: the weights are used where they lie. Models written for cuDNN call this."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer in each direction."""
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[weight for weight in self._weights(suffix) if weight is not None] for suffix in suffixes]

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and the final state, (layers * directions, [batch,] width).

        A `PackedSequence` gives another, and the state after each sequence's own last step.
        """
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            start = [_in_order(part, input.sorted_indices) for part in self._state(hx)]
            padded, lengths = unpacked(input, 0)
            steps, *state = self._run((padded, lengths.to_device(padded.device)), start, False)
            output = input._replace(data=packed(steps, input.batch_sizes))
            state = [_in_order(part, input.unsorted_indices) for part in state]
        else:
            output, *state = self._run((input,), self._state(hx), bool(self.batch_first))
        return output, tuple(state) if self.mode == "LSTM" else state[0]

    def _run(self, inputs: tuple[Tensor, ...], state: Sequence[Tensor], batch_first: bool) -> list[Tensor]:
        name, dropout = type(self).__name__, self.dropout if self.training else 0.0
        check_probability(name, "dropout", dropout)
        weights = [[*map(self._weights, self._suffixes(layer))] for layer in range(self.num_layers)]
        return ops.recurrent_layers.several(name, self.mode, inputs, state, weights, batch_first, dropout or None)

    def extra_repr(self) -> str:
        options = self._changed(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)
        return f"{self.input_size}, {self.hidden_size}{options}"


class RNN(_Layers):
    """Layers of `h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)`, with dropout between them."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.mode, self.nonlinearity = f"RNN_{nonlinearity.upper()}", nonlinearity


class LSTM(_Layers):
    """Long short-term memory, whose state is a pair (h, c). The weights hold the input, forget, cell and output gates.

    With `proj_size`, a learned matrix narrows `h` to that width after each step.
    """

    mode = "LSTM"


class GRU(_Layers):
    """Gated recurrent units. The weights hold the reset gate, the update gate and the candidate."""

    mode = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
