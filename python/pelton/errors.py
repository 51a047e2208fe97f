"""Every error derives from `Error`, and from the built-in that a Python programmer would catch."""

__all__ = [
    "AnomalyError",
    "AxisError",
    "DTypeError",
    "DivisionByZeroError",
    "Error",
    "ExecutionError",
    "IntegerOverflowError",
    "InvalidValueError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "UnsupportedError",
]


class Error(Exception):
    """The base of all that Pelton raises."""


class InvalidValueError(Error, ValueError):
    """Shapes that do not fit, a bad argument, or a bad file."""


class DTypeError(Error, TypeError):
    """A dtype, or a Python type, that the operation does not take."""


class OutOfRangeError(Error, IndexError):
    """An index that does not suit the tensor."""


class AxisError(Error, ValueError, IndexError):
    """An axis that the tensor does not have."""


class IntegerOverflowError(Error, OverflowError):
    """A Python number that does not fit in an integer dtype."""


class DivisionByZeroError(Error, ZeroDivisionError):
    """Integer division or remainder by zero."""


class OutOfMemoryError(Error, MemoryError):
    """A request for more memory than the device can give."""


class UnsupportedError(Error, NotImplementedError):
    """Something that Pelton cannot do."""


class ExecutionError(Error, RuntimeError):
    """A call that is wrong in the present state of a tensor, the tape or a device."""


class AnomalyError(ExecutionError, FloatingPointError):
    """A NaN or an infinity that `detect_anomaly` has found."""
