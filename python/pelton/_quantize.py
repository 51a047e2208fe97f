"""Quantizing the weights of a module."""

from collections.abc import Sequence

from pelton._core import Tensor
from pelton.errors import Error
from pelton.nn._embedding import Embedding
from pelton.nn._linear import Linear
from pelton.nn._module import Module
from pelton.nn._patterns import Patterns
from pelton.nn._quantized import QuantizedWeight

__all__ = ["QuantizedWeight", "quantize"]


def quantize(module: Module, bits: int = 4, block: int = 32, match: str | Sequence[str] = "*") -> list[str]:
    """Replaces the matching weights of Linear and Embedding layers by `QuantizedWeight`s, and gives their names.

    Each number keeps 2, 4 or 8 bits, and each `block` of a row gets a scale and a zero point. Activations are not
    rounded. A pattern is a glob, and matches a weight by its name or by that of its layer. Layers that share a
    weight go on sharing it, if they all match.
    """
    patterns = Patterns("quantize", module, match)
    layers = {
        name: layer
        for path, layer in module.named_modules()
        if _has_float_weight(layer) and (name := patterns.pick(path, "weight"))
    }
    patterns.check_all_matched("float weight of a Linear or an Embedding (an ONNX file needs pelton.onnx.quantize)")

    # Everything that can fail comes first, so that a failure leaves the module as it was.
    made: dict[int, QuantizedWeight] = {}
    for name, layer in layers.items():
        weight = layer.get_parameter("weight")
        try:
            made[id(weight)] = made.get(id(weight)) or QuantizedWeight(weight, bits, block)
        except Error as error:
            raise type(error)(f"{error} (in {name})") from None
    for layer, quantized in [(layer, made[id(layer.get_parameter("weight"))]) for layer in layers.values()]:
        layer._set_member("weight", quantized.train(layer.training), "module")
    return list(layers)


def _has_float_weight(layer: Module) -> bool:
    """An Embedding with `max_norm` writes to its table, which codes do not allow."""
    suits = isinstance(layer, Linear) or (isinstance(layer, Embedding) and layer.max_norm is None)
    weight = vars(layer).get("weight")
    return suits and isinstance(weight, Tensor) and weight.size > 0
