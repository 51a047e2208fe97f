"""The methods of `Tensor` that are written in Python."""


class TensorMethods:
    """Its attributes are copied onto the extension's class."""
