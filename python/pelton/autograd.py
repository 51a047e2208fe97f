"""PyTorch's interface to the tape: gradients of tensors, and functions with their own backward."""

from collections.abc import Sequence
from typing import Any, Literal

from pelton import _core
from pelton._core import Tensor
from pelton._state.modes import no_grad, set_grad_enabled
from pelton._utils.lacking import unsupported
from pelton.errors import ExecutionError, UnsupportedError

__all__ = ["Function", "FunctionCtx", "backward", "grad"]

_Tensors = Tensor | Sequence[Tensor]
_Seeds = Tensor | Sequence[Tensor | None] | None


def _roots(outputs: _Tensors, seeds: _Seeds) -> tuple[list[Tensor], list[Tensor | None]]:
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    if seeds is None:
        return outputs, [None] * len(outputs)
    return outputs, [seeds] if isinstance(seeds, Tensor) else list(seeds)


def backward(
    tensors: _Tensors,
    grad_tensors: _Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: _Tensors | None = None,
) -> None:
    """`Tensor.backward` for several tensors in one pass."""
    roots, retain_graph = _roots(tensors, grad_tensors), create_graph if retain_graph is None else retain_graph
    if inputs is None:
        _core.backward(*roots, retain_graph, create_graph)
        return
    inputs = list(dict.fromkeys([inputs] if isinstance(inputs, Tensor) else inputs))
    if not inputs:
        raise ExecutionError("backward: inputs cannot be empty; leave it out to reach every leaf")
    grads = _core.gradients(*roots, inputs, retain_graph, create_graph)
    with set_grad_enabled(create_graph):
        for x, found in zip(inputs, grads, strict=True):
            if found is not None and x.grad is not None:
                x.grad.add_(found)
            elif found is not None:
                x.grad = found


def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: Literal[True] = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` by each of `inputs`, as a tuple. No `.grad` changes.

    An input that the outputs do not depend on is an error, or None with `allow_unused`, or zeros with
    `materialize_grads`. With `create_graph` the gradients can be differentiated in their turn.
    """
    if is_grads_batched:
        raise unsupported("grad(is_grads_batched=True)")
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    retain_graph = create_graph if retain_graph is None else retain_graph
    grads = _core.gradients(*_roots(outputs, grad_outputs), inputs, retain_graph, create_graph)
    for position, (x, found) in enumerate(zip(inputs, grads, strict=True)):
        if found is None and materialize_grads:
            grads[position] = _core.full(x.shape, 0, x.dtype, x.device)
        elif found is None and not allow_unused:
            raise ExecutionError(f"grad: the outputs do not depend on input {position}; pass allow_unused=True")
    return tuple(grads)


class FunctionCtx:
    """What the forward of a `Function` leaves for its backward. It takes any other attributes too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps these as `saved_tensors`, with the values that they have when forward returns."""
        self.saved_tensors = tensors

    def mark_dirty(self, *arguments: Tensor) -> None:
        """Forward has changed these arguments in place, and returns them. They become its outputs on the tape."""
        self._dirty = arguments

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """These outputs will not require a gradient."""
        self._constants = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """Whether backward gets zeros (the default) or None for an output that nothing used."""
        self._materialize_grads = value


class Function:
    """An operation with its own derivative. Subclasses define static `forward` and `backward`; users call `apply`.

    `forward(ctx, *args)` runs off the tape. `backward(ctx, *grads)` gets a gradient for each output, and returns one,
    or None, for each argument. Written in tensor operations, it has derivatives of its own. A subclass that defines
    `setup_context(ctx, inputs, output)` has a `forward` without `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the results. It gets a context before its arguments, unless the class defines `setup_context`."""
        raise UnsupportedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Saves what `backward` needs, for a `forward` that takes no context."""
        raise UnsupportedError("this Function's forward takes the context itself")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Gets a gradient for each result, and returns one, or None, for each argument."""
        raise UnsupportedError("a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward`, and records it as one step."""
        inputs = [_core.snapshot(arg) for arg in args if isinstance(arg, Tensor)]
        recording = _core.is_grad_enabled()
        ctx = FunctionCtx(tuple(recording and isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        with no_grad():
            if cls.setup_context is Function.setup_context:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        results = list(result) if isinstance(result, tuple) else [result]
        dirty = {at: item for at, item in enumerate(results) if any(item is changed for changed in ctx._dirty)}
        if {*map(id, ctx._dirty)} - ({*map(id, dirty.values())} & {*map(id, args)}):
            raise ExecutionError(f"{cls.__name__}.forward must return each argument that it gives to mark_dirty")
        step = _Step(cls, ctx, args, results)
        recorded = _core.record(inputs, [results[at] for at in step.differentiable], step.kept, step)
        results = [Tensor(item) if isinstance(item, Tensor) else item for item in results]
        for position, output in zip(step.differentiable, recorded, strict=True):
            results[position] = output
        for position, changed in dirty.items():
            results[position] = changed.copy_(results[position])
        return tuple(results) if isinstance(result, tuple) else results[0]


class _Step:
    """One recorded call of a `Function`: it translates between the tape, which sees only tensors, and `backward`."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...], results: list[Any]) -> None:
        self.function, self.ctx = function, ctx
        self.is_tensor = [isinstance(arg, Tensor) for arg in args]
        self.types = [(item.shape, item.dtype) if isinstance(item, Tensor) else None for item in results]
        constants = set(map(id, ctx._constants))
        self.differentiable = [at for at, item in enumerate(results) if self.types[at] and id(item) not in constants]
        # A saved output comes back from the tape with its place on it, so that second derivatives pass through it.
        outputs = {id(results[at]): output for output, at in enumerate(self.differentiable)}
        dirty = set(map(id, ctx._dirty))
        self.saved_outputs = {
            at: outputs[id(saved)]
            for at, saved in enumerate(ctx.saved_tensors)
            if id(saved) in outputs and (id(saved) in dirty or not any(saved is arg for arg in args))
        }
        self.kept = list(self.saved_outputs.values())
        self.saved = [None if saved is None else _core.snapshot(saved) for saved in ctx.saved_tensors]
        ctx.saved_tensors = ctx._constants = ctx._dirty = ()

    def __call__(self, grads: list[Tensor | None], needs: list[bool], kept: list[Tensor]) -> list[Tensor | None]:
        ctx, received = self.ctx, dict(zip(self.differentiable, grads, strict=True))
        incoming = [received.get(position) for position in range(len(self.types))]
        for position, ty in enumerate(self.types):
            if incoming[position] is None and ty is not None and ctx._materialize_grads:
                incoming[position] = _core.full(ty[0], 0, ty[1])
        restored, needed = dict(zip(self.saved_outputs, kept, strict=True)), iter(needs)
        ctx.needs_input_grad = tuple(is_tensor and next(needed) for is_tensor in self.is_tensor)
        ctx.saved_tensors = tuple(restored.get(at, saved) for at, saved in enumerate(self.saved))
        try:
            result = self.function.backward(ctx, *incoming)
        finally:
            ctx.saved_tensors = ()
        results, count = list(result) if isinstance(result, tuple | list) else [result], len(self.is_tensor)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise ExecutionError(
                f"{self.function.__name__}.backward returned {len(results)} gradients for {count} arguments; "
                "return one, or None, for each"
            )
        return [item for item, is_tensor in zip(results, self.is_tensor, strict=False) if is_tensor]
