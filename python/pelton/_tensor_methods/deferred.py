"""The names of PyTorch's less common methods. Their code is imported by the first use of one."""

from typing import Any

from pelton._core import Tensor
from pelton._utils.lacking import MissingNameError

# These have a form that works in place too, whose name ends in an underscore.
WITH_IN_PLACE = """
    absolute acos acosh addbmm addmm addmv addr arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil
    clamp_max clamp_min clip copysign cos cosh cumprod cumsum deg2rad digamma divide eq erf erfc erfinv exp2 expm1 fix
    floor floor_divide fmod frac ge greater greater_equal gt heaviside hypot i0 index_copy index_fill index_put
    index_reduce ldexp le less less_equal lgamma log10 log1p log2 logical_and logical_not logical_or logical_xor logit
    lt masked_scatter multiply mvlgamma nan_to_num ne negative nextafter not_equal put rad2deg reciprocal remainder
    renorm round rsqrt scatter_reduce sgn sin sinc sinh square subtract tan tril triu true_divide trunc xlogy
""".split()  # noqa: SIM905
OTHERS = """
    addcdiv addcmul adjoint allclose aminmax apply_ argwhere bernoulli bincount broadcast_to cauchy_ conj corrcoef
    count_nonzero cov cross cummax cummin diag diag_embed diagflat diagonal diagonal_scatter diff dist dsplit
    element_size equal exponential_ fill_diagonal_ fliplr flipud float_power fmax fmin geometric_ ger get_device histc
    hsplit inner is_complex is_nonzero is_pinned is_same_size is_signed isclose isneginf isposinf isreal kron kthvalue
    log_normal_ logaddexp logaddexp2 logcumsumexp masked_select matrix_power median mode moveaxis msort mv nanmean
    nanmedian nanquantile nansum ndimension nelement new new_tensor outer pin_memory positive quantile random_
    record_stream resize_ resize_as_ rot90 select select_scatter signbit slice_scatter split_with_sizes squeeze_
    sum_to_size swapdims t_ take_along_dim tensor_split trace transpose_ unfold unique unique_consecutive unsqueeze_
    vdot vsplit where
""".split()  # noqa: SIM905
LACKING = """
    H angle as_strided as_strided_ as_subclass cdouble cfloat cholesky cholesky_solve coalesce data_ptr dequantize det
    frexp gcd histogram igamma igammac imag indices int_repr inverse istft lcm logdet lu lu_solve mH map_
    matrix_exp names nonzero_static pinverse polygamma qr register_post_accumulate_grad_hook rename set_ share_memory_
    slogdet stft storage storage_offset stride svd to_dense to_sparse to_sparse_csr triangular_solve untyped_storage
    values
""".split()  # noqa: SIM905


class _Deferred:
    """Stands for a method until that is first looked up."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if self.name in LACKING:
            raise MissingNameError(f"Tensor.{self.name} is a PyTorch feature that Pelton lacks")
        from pelton._tensor_methods.less_common import method_named

        setattr(Tensor, self.name, method := method_named(self.name))
        return method.__get__(tensor, owner)


def install() -> None:
    """The methods that are always there must be installed after these, and take their places."""
    for name in (*WITH_IN_PLACE, *(f"{name}_" for name in WITH_IN_PLACE), *OTHERS, *LACKING):
        setattr(Tensor, name, _Deferred(name))
