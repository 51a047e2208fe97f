"""Recurrent layers and their cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pelton import _core
from pelton._array.dtypes import HALVES
from pelton._array.manipulation import stack, unstack
from pelton._control_flow.scan import scan
from pelton._core import Device, DType, Tensor
from pelton._tracing.numbers import is_open
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import init
from pelton.nn._activations import relu, sigmoid, tanh
from pelton.nn._arguments import (
    check_choice,
    check_positive,
    check_probability,
    check_shape,
    half_dtype_of,
    narrowed,
    widened,
)
from pelton.nn._dropout import dropout
from pelton.nn._module import Module
from pelton.nn._parameter import new_parameter

# The hidden state, followed in an LSTM by the cell state.
_State: TypeAlias = tuple[Tensor, ...]
# Takes the projections of the input and of the hidden state, each (batch, gates * hidden_size), and the old state.
_Step: TypeAlias = Callable[[Tensor, Tensor, _State], _State]


def _tanh_step(fresh: Tensor, carried: Tensor, state: _State) -> _State:
    return (tanh(fresh + carried),)


def _relu_step(fresh: Tensor, carried: Tensor, state: _State) -> _State:
    return (relu(fresh + carried),)


def _lstm_step(fresh: Tensor, carried: Tensor, state: _State) -> _State:
    gates, width = fresh + carried, state[1].shape[1]
    enter, keep = sigmoid(gates[:, :width]), sigmoid(gates[:, width : 2 * width])
    cell = keep * state[1] + enter * tanh(gates[:, 2 * width : 3 * width])
    return sigmoid(gates[:, 3 * width :]) * tanh(cell), cell


def _gru_step(fresh: Tensor, carried: Tensor, state: _State) -> _State:
    width = state[0].shape[1]
    gates = sigmoid(fresh[:, : 2 * width] + carried[:, : 2 * width])
    candidate = tanh(fresh[:, 2 * width :] + gates[:, :width] * carried[:, 2 * width :])
    return (candidate + gates[:, width:] * (state[0] - candidate),)


# For each mode, its number of gates and its step.
_MODES: dict[str, tuple[int, _Step]] = {
    "RNN_TANH": (1, _tanh_step),
    "RNN_RELU": (1, _relu_step),
    "LSTM": (4, _lstm_step),
    "GRU": (3, _gru_step),
}


def _narrowed(results: _State, weight: Tensor, input: Tensor) -> _State:
    return tuple(narrowed(result, half_dtype_of(weight, input)) for result in results)


def _plain_mode(layer: str, nonlinearity: str) -> str:
    check_choice(layer, "nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        check_positive(type(self).__name__, hidden_size=hidden_size)
        self.mode, self.input_size, self.hidden_size, self.bias = mode, input_size, hidden_size, bias

    def _add_weights(
        self, suffix: str, inputs: int, outputs: int, device: Device | str | None, dtype: DType | None
    ) -> None:
        rows = _MODES[self.mode][0] * self.hidden_size
        for source, columns in [("ih", inputs), ("hh", outputs)]:
            self.register_parameter(f"weight_{source}{suffix}", new_parameter((rows, columns), device, dtype))
        for source in ("ih", "hh"):
            self.register_parameter(
                f"bias_{source}{suffix}", new_parameter((rows,), device, dtype) if self.bias else None
            )

    def _affine(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._widened(f"weight_{name}"), self._widened(f"bias_{name}")

    def _widened(self, name: str) -> Any:
        """Half-precision weights become float32, and with them the gates, the state and the sums of gradients."""
        weight = getattr(self, name, None)
        return None if weight is None else widened(weight)

    def reset_parameters(self) -> None:
        """Draws all parameters uniformly within `1 / sqrt(hidden_size)`."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, x: Tensor, batched_rank: int, layout: str) -> None:
        if x.ndim not in (batched_rank - 1, batched_rank) or x.shape[-1] != self.input_size:
            raise InvalidValueError(
                f"{type(self).__name__}: the input must be ({layout} {self.input_size}), but has shape {x.shape}"
            )

    def _initial_state(self, hx: Any, leading: tuple[int, ...], outputs: int, like: Tensor) -> _State:
        name, paired = type(self).__name__, self.mode == "LSTM"
        shapes = [(*leading, width) for width in ((outputs, self.hidden_size) if paired else (outputs,))]
        if hx is None:
            return tuple(_core.full(shape, 0, like.dtype, like.device) for shape in shapes)
        state = tuple(hx) if paired and isinstance(hx, tuple | list) else (hx,)
        if len(state) != len(shapes) or not all(isinstance(part, Tensor) for part in state):
            raise DTypeError(f"{name}: hx must be {'a pair of tensors (h, c)' if paired else 'one tensor'}")
        for label, part, shape in zip(("the hidden state", "the cell state"), state, shapes, strict=False):
            check_shape(name, label, part, shape)
        return state


class _Cell(_Recurrent):
    weight_hh: Tensor

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Device | str | None, dtype: DType | None
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, from one step of input. The state starts at zero."""
        self._check_input(input, 2, "[batch,]")
        weight, bias = self._affine("hh")
        state = self._initial_state(hx, input.shape[:-1], self.hidden_size, weight)
        x, state = (input, state) if input.ndim == 2 else (input[None], tuple(part[None] for part in state))
        state = _MODES[self.mode][1](_core.linear(x, *self._affine("ih")), _core.linear(state[0], weight, bias), state)
        if self.weight_hh.dtype in HALVES:
            state = _narrowed(state, self.weight_hh, input)
        state = state if input.ndim == 2 else tuple(part[0] for part in state)
        return state if self.mode == "LSTM" else state[0]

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
        super().__init__(_plain_mode("RNNCell", nonlinearity), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    def extra_repr(self) -> str:
        return super().extra_repr() + self._changed(nonlinearity="tanh")


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)


class _Layers(_Recurrent):
    weight_hh_l0: Tensor

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: Device | str | None,
        dtype: DType | None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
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

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's output at every step, and the final state, (layers * directions, [batch,] width)."""
        self._check_input(input, 3, "[batch,] length," if self.batch_first else "length, [batch,]")
        batched = input.ndim == 3
        x = input[:, None] if not batched else input.swapaxes(0, 1) if self.batch_first else input
        if x.shape[0] == 0:
            raise InvalidValueError(f"{type(self).__name__}: the input of shape {input.shape} has no steps")
        passes = self.num_layers * len(self._suffixes(0))
        leading = (passes, x.shape[1]) if batched else (passes,)
        initial = self._initial_state(hx, leading, self.proj_size or self.hidden_size, self._affine("hh_l0")[0])

        finals: list[_State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            directions = []
            for suffix in self._suffixes(layer):
                start = tuple(part[len(finals)] if batched else part[len(finals), None] for part in initial)
                output, final = self._scan(x, start, suffix)
                directions.append(output)
                finals.append(final)
            x = _core.concat(directions, -1) if self.bidirectional else directions[0]

        state = tuple(stack(parts) if batched else _core.concat(parts, 0) for parts in zip(*finals, strict=True))
        if self.weight_hh_l0.dtype in HALVES:
            x, state = _narrowed((x,), self.weight_hh_l0, input)[0], _narrowed(state, self.weight_hh_l0, input)
        output = x[:, 0] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        return output, state if self.mode == "LSTM" else state[0]

    def _scan(self, x: Tensor, state: _State, suffix: str) -> tuple[Tensor, _State]:
        """One layer in one direction, over (length, batch, width)."""
        gates, weights = _MODES[self.mode][1], (*self._affine(f"hh{suffix}"), self._widened(f"weight_hr{suffix}"))

        def step(fresh: Tensor, state: _State, weights: Sequence[Any]) -> _State:
            weight, bias, projection = weights
            state = gates(fresh, _core.linear(state[0], weight, bias), state)
            return state if projection is None else (_core.linear(state[0], projection, None), *state[1:])

        order = slice(None, None, -1 if suffix.endswith("reverse") else 1)
        inputs = _core.linear(x, *self._affine(f"ih{suffix}"))
        if is_open(x.shape[0]):
            # The first step settles the dtypes of the state, which a loop must keep.
            states = scan(step, step(inputs[order][0], state, weights), inputs[order][1:], weights)
            return _core.snapshot(states[0][: x.shape[0]][order]), tuple(part[-1] for part in states)
        outputs = []
        for fresh in unstack(inputs)[order]:
            state = step(fresh, state, weights)
            outputs.append(state[0])
        return stack(outputs[order]), state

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
        super().__init__(
            _plain_mode("RNN", nonlinearity),
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            0,
            device,
            dtype,
        )
        self.nonlinearity = nonlinearity


class LSTM(_Layers):
    """Long short-term memory, whose state is a pair (h, c). The weights hold the input, forget, cell and output gates.

    With `proj_size`, a learned matrix narrows `h` to that width after each step.
    """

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
        super().__init__(
            "LSTM",
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            proj_size,
            device,
            dtype,
        )


class GRU(_Layers):
    """Gated recurrent units. The weights hold the reset gate, the update gate and the candidate."""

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
            "GRU", input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
