"""Scaled dot-product attention, and the layer that projects into its heads."""

from typing import Any

from pelton import _core
from pelton._array.dtypes import HALVES
from pelton._core import Device, DType, Tensor, ops
from pelton._tracing.numbers import is_host_number
from pelton._utils.lacking import unsupported
from pelton.errors import InvalidValueError
from pelton.nn import _adapters, init
from pelton.nn._arguments import check_positive, check_probability
from pelton.nn._linear import Linear, linear
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for operands of (..., length, width).

    A bool mask is true where a query may look. What it or `is_causal` hides has no bearing on the weights, even if it
    is NaN, and a query that may look nowhere gives zeros. `scale` defaults to `1 / sqrt(width)`. With `enable_gqa`,
    each head of the key and value serves a run of the query's heads.
    """
    check_probability("scaled_dot_product_attention", "dropout_p", dropout_p)
    if scale is not None and is_host_number(scale) and query.dtype not in HALVES and _core.get_autocast() is None:
        # The kernel takes a constant, while this scale is an input of a trace. A 16-bit query would be rounded.
        query, scale = query * scale, 1.0
    return ops.attention((query, key, value), attn_mask, dropout_p, is_causal, scale, bool(enable_gqa))


def _attend(
    inputs: tuple[Tensor, Tensor, Tensor],
    parameters: tuple[Tensor | None, ...],
    heads: int,
    flags: tuple[bool, bool, bool],
    masks: tuple[Tensor | None, Tensor | None],
    dropout: float,
    averages_weights: bool | None,
) -> list[Any]:
    """The joined heads and the weights. The arguments are those of the Rust function."""
    check_probability("MultiheadAttention", "dropout", dropout)
    (query, key, value), is_causal = inputs, flags[2]
    return ops.multi_head_attention.several(
        (query,) if query is key is value else inputs,
        parameters,
        heads,
        [*map(bool, flags)],
        (None, masks[1]) if is_causal else masks,
        dropout if averages_weights is not None and dropout else float(dropout),
        averages_weights,
    )


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`MultiheadAttention` with the given weights, over (length, [batch,] width)."""
    if static_k is not None or static_v is not None:
        raise unsupported("multi_head_attention_forward with static_k or static_v")
    if query.shape[-1:] != (embed_dim_to_check,) or (bias_k is None) != (bias_v is None):
        raise InvalidValueError(
            f"multi_head_attention_forward: the query {query.shape} must be {embed_dim_to_check} wide, and bias_k and "
            "bias_v must come together"
        )
    packed = None if use_separate_proj_weight else in_proj_weight
    mixed, weights = _attend(
        (query, key, value),
        (packed, q_proj_weight, k_proj_weight, v_proj_weight, in_proj_bias, bias_k, bias_v),
        num_heads,
        (False, add_zero_attn, is_causal),
        (attn_mask, key_padding_mask),
        dropout_p if training else 0.0,
        bool(average_attn_weights) if need_weights else None,
    )
    return linear(mixed, out_proj_weight, out_proj_bias), weights


class MultiheadAttention(Module):
    """Attention in `num_heads` learned subspaces, over (length, batch, width), or batch first, or without a batch."""

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter | None
    k_proj_weight: Parameter | None
    v_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_positive("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        check_probability("MultiheadAttention", "dropout", dropout)
        if embed_dim % num_heads:
            raise InvalidValueError(f"MultiheadAttention: num_heads={num_heads} must divide embed_dim={embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in [
            ("in_proj_weight", (3 * embed_dim, embed_dim), packed),
            ("q_proj_weight", (embed_dim, embed_dim), not packed),
            ("k_proj_weight", (embed_dim, self.kdim), not packed),
            ("v_proj_weight", (embed_dim, self.vdim), not packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ]:
            self.register_parameter(name, new_parameter(shape, device, dtype) if wanted else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def _matrices(self) -> list[_adapters.Matrix]:
        return _adapters.matrices(self, *_PROJECTIONS)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives the output and the attention weights. `need_weights=False` gives None for those, and is faster.

        Here a bool mask is true where a query may *not* look. `is_causal` says that `attn_mask` is the causal mask,
        which may then be left out.
        """
        mixed, weights = _attend(
            (query, key, value),
            (*(_adapters.merged(self, name) for name in _PROJECTIONS), self.in_proj_bias, self.bias_k, self.bias_v),
            self.num_heads,
            (self.batch_first, self.add_zero_attn, is_causal),
            (attn_mask, key_padding_mask),
            self.dropout if self.training else 0.0,
            bool(average_attn_weights) if need_weights else None,
        )
        return self.out_proj(mixed), weights
