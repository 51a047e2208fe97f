"""Singular values, for the matrix norms that need them. No device has a factorization, so NumPy computes them."""

import math
from typing import Any

import numpy as np

from pelton import _core
from pelton._array.creation import eye
from pelton._array.elementwise import isfinite
from pelton._core import Tensor
from pelton._tracing.callbacks import Spec, host_callback
from pelton._tracing.numbers import smaller
from pelton.autograd import Function


def singular_values(x: Tensor) -> Tensor:
    """Those of each float32 or float64 matrix, descending. All are NaN where an element is not finite."""
    is_finite = isfinite(x)
    _, values, _ = _Decomposition.apply(_core.where(is_finite, x, 0.0))
    return _core.where(is_finite.all(axis=(-2, -1))[..., None], values, math.nan)


class _Decomposition(Function):
    """`x == u * s[..., None, :] @ vt`. The gradient of `s` is made of `u` and `vt`, so theirs are its second one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        *batch, rows, columns = x.shape
        count = smaller(rows, columns)
        specs = [Spec((*batch, *shape), x.dtype) for shape in ((rows, count), (count,), (count, columns))]
        factors = tuple(host_callback(lambda x: list(np.linalg.svd(x, full_matrices=False)), specs, x))
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)
        return factors

    @staticmethod
    def backward(ctx: Any, grad_u: Tensor | None, grad_s: Tensor | None, grad_vt: Tensor | None) -> Any:
        u, s, vt = ctx.saved_tensors
        terms = []
        if grad_s is not None:
            terms.append(u * grad_s[..., None, :] @ vt)
        if grad_u is not None:
            terms.append(_through_left_vectors(u, s, grad_u) @ vt)
        if grad_vt is not None:
            terms.append(u @ _through_left_vectors(vt.mT, s, grad_vt.mT).mT)
        return sum(terms[1:], terms[0])


def _through_left_vectors(u: Tensor, s: Tensor, grad_u: Tensor) -> Tensor:
    """The gradient of `x @ vt.mT`: the vectors turn among themselves, and out of the space that they span."""
    s, inside = s[..., None, :], u.mT @ grad_u
    gaps = s * s - (s * s).mT + eye(s.shape[-1], dtype=s.dtype, device=s.device)  # The diagonal's numerators are zero.
    return u @ ((inside - inside.mT) * s / gaps) + (grad_u - u @ inside) / s
