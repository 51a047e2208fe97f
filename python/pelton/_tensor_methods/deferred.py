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
    addcdiv addcmul adjoint allclose aminmax apply_ argwhere bernoulli bincount broadcast_to cauchy_ conj conj_physical
    corrcoef count_nonzero cov cross cummax cummin diag diag_embed diagflat diagonal diagonal_scatter diff dist dsplit
    element_size equal exponential_ fill_diagonal_ fliplr flipud float_power fmax fmin geometric_ ger get_device histc
    hsplit inner is_complex is_nonzero is_pinned is_same_size is_signed isclose isneginf isposinf isreal kron kthvalue
    log_normal_ logaddexp logaddexp2 logcumsumexp masked_select matrix_power median mode moveaxis msort mv nanmean
    nanmedian nanquantile nansum ndimension nelement new new_tensor outer pin_memory positive quantile random_
    record_stream resize_ resize_as_ rot90 select select_scatter signbit slice_scatter split_with_sizes squeeze_
    sum_to_size swapdims t_ take_along_dim tensor_split trace transpose_ unfold unique unique_consecutive unsqueeze_
    vdot vsplit where
""".split()  # noqa: SIM905
LACKING = """
    angle as_strided as_strided_ as_strided_scatter as_subclass ccol_indices cdouble cfloat chalf cholesky
    cholesky_inverse cholesky_solve coalesce col_indices conj_physical_ const_data_ptr crow_indices data_ptr dense_dim
    dequantize det dim_order eig float_power_ frexp gcd gcd_ geqrf grad_dtype H hardshrink hash_tensor histogram igamma
    igamma_ igammac igammac_ imag index indices int_repr inverse ipu is_coalesced is_conj is_distributed is_inference
    is_ipu is_maia is_mkldnn is_mps is_mtia is_neg is_set_to is_shared is_sparse_csr is_vulkan is_xla is_xpu istft lcm
    lcm_ logdet lstsq lu lu_solve map2_ map_ matrix_exp mH module_load mtia name names narrow_copy new_empty_strided
    nonzero_static orgqr ormqr output_nr pinverse polygamma polygamma_ prelu q_per_channel_axis q_per_channel_scales
    q_per_channel_zero_points q_scale q_zero_point qr qscheme register_post_accumulate_grad_hook reinforce rename resize
    resize_as resize_as_sparse_ resolve_conj resolve_neg retains_grad row_indices set_ share_memory_ slice_inverse
    slogdet smm solve sparse_dim sparse_mask sparse_resize_ sparse_resize_and_clear_ sspaddmm stft storage
    storage_offset storage_type stride svd swapaxes_ swapdims_ symeig to_dense to_mkldnn to_padded_tensor to_sparse
    to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr triangular_solve unsafe_chunk unsafe_split
    unsafe_split_with_sizes untyped_storage values volatile xpu
""".split()  # noqa: SIM905
NAMES = (*WITH_IN_PLACE, *(f"{name}_" for name in WITH_IN_PLACE), *OTHERS, *LACKING)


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
    for name in NAMES:
        setattr(Tensor, name, _Deferred(name))
