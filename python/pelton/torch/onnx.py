"""Export to ONNX."""

from typing import TYPE_CHECKING, Any

import pelton as pt
from pelton._utils.lacking import lacking, unsupported


def export(model: Any, args: Any, f: Any, *, input_names: Any = None, output_names: Any = None, **options: Any) -> None:
    """`pelton.onnx.export`."""
    if options:
        raise unsupported(f"onnx.export({next(iter(options))}=...)")
    pt.onnx.export(model, args, f, input_names=input_names, output_names=output_names)


def is_in_onnx_export() -> bool:
    """False, so that a model exports what it computes."""
    return False


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.onnx")
