"""The report of what stays in PyTorch."""


class FallbackWarning(UserWarning):
    """Some operators of a compiled graph run in PyTorch. As an error, it forbids that."""

    def __init__(self, message: str, operators: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self._operators = operators or {}

    @property
    def operators(self) -> dict[str, int]:
        """How often the graph calls each of them, by names such as "aten.lgamma.default"."""
        return self._operators
