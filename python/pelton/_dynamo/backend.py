"""The entry point. It can be imported without PyTorch, as tools that walk the package do."""

from collections.abc import Callable, Sequence
from typing import Any

from pelton.errors import InvalidValueError


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `torch.compile` takes this function, or its name "pelton", as `backend`.

    With `options={"freezing": True}` inference keeps parameters packed between calls, and may miss writes to `.data`.
    """
    others = dict(options or {})
    freezing = others.pop("freezing", False)
    if others:
        raise InvalidValueError(
            f"torch.compile: the backend 'pelton' has no option {next(iter(others))!r}, only 'freezing'"
        )
    if not isinstance(freezing, bool):
        raise InvalidValueError(f"torch.compile: the option 'freezing' must be True or False, not {freezing!r}")
    from pelton._dynamo.passes import compile_graph

    return compile_graph(graph, example_inputs, freezing)
