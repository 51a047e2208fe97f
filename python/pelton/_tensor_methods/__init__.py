"""The methods of `Tensor` that are written in Python."""

from pelton._core import Tensor
from pelton._tensor_methods import augmented_assignment, deferred
from pelton._tensor_methods.conversions import Conversions
from pelton._tensor_methods.gradients import GradientMethods
from pelton._tensor_methods.in_place import InPlaceMethods
from pelton._tensor_methods.indexed import IndexedMethods
from pelton._tensor_methods.numpy_style import NumPyMethods
from pelton._tensor_methods.protocols import Protocols
from pelton._tensor_methods.shared_names import SharedNames
from pelton._tensor_methods.torch_style import TorchMethods


class TensorMethods(
    Protocols, NumPyMethods, SharedNames, TorchMethods, IndexedMethods, Conversions, InPlaceMethods, GradientMethods
):
    """To a type checker, the base of `Tensor`. At run time its attributes are copied onto the extension's class."""


def install() -> None:
    augmented_assignment.install()
    deferred.install()
    for mixin in TensorMethods.__bases__:
        for name, attribute in vars(mixin).items():
            if callable(attribute) or isinstance(attribute, property):
                setattr(Tensor, name, attribute)
