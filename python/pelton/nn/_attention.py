"""Scaled dot-product attention, and the layer that projects into its heads."""

import math

import pelton as pt
from pelton import _core
from pelton._core import Device, DType, Tensor, where
from pelton._jit.numbers import larger
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import init
from pelton.nn._arguments import check_positive, check_probability, check_shape, in_dtype_of, widened
from pelton.nn._dropout import dropout
from pelton.nn._linear import Linear
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter

_SDPA = "scaled_dot_product_attention"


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

    A bool mask is true where a query may look, and a query that may look nowhere gives zeros. `scale` defaults to
    `1 / sqrt(width)`. With `enable_gqa`, each head of the key and value serves a run of the query's heads.
    """
    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    if not dropout_p:
        return _core.attention(query, key, value, attn_mask, scale, is_causal)
    check_probability(_SDPA, "dropout_p", dropout_p)
    return dropout(_attention_weights(query, key, attn_mask, scale, is_causal), dropout_p) @ value


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise InvalidValueError(
            f"{_SDPA}: enable_gqa needs (..., heads, length, width), where the heads of {x.shape} "
            f"divide those of the query {query.shape}"
        )
    *batch, heads, length, width = x.shape
    wanted = query.shape[-3]
    repeated = _core.broadcast_to(x[..., None, :, :], (*batch, heads, wanted // heads, length, width))
    return repeated.reshape(*batch, wanted, length, width)


def _additive(operation: str, mask: Tensor, hidden: bool, dtype: DType) -> Tensor:
    """A mask to add to the scores, from a float mask, or a bool mask that equals `hidden` where none may look."""
    if mask.dtype is pt.bool:
        return where(mask == hidden, -math.inf, _core.full((), 0, dtype))
    if not mask.dtype.is_floating_point:
        raise DTypeError(f"{operation}: a mask must be bool or floating-point, not {mask.dtype.name}")
    return mask


def _future(queries: int, keys: int) -> Tensor:
    return _core.arange(queries)[:, None] < _core.arange(keys)


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, causal: bool) -> Tensor:
    """The probabilities, which the fused kernel never holds in full."""
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1]:
        raise InvalidValueError(
            f"{_SDPA}: the query {query.shape} and the key {key.shape} must be (..., length, width) of one width"
        )
    products = (query * (larger(query.shape[-1], 1) ** -0.5 if scale is None else scale)) @ key.swapaxes(-1, -2)
    scores = widened(products)
    if causal:
        scores = where(_future(*scores.shape[-2:]), -math.inf, scores)
    if mask is None or not scores.shape[-1]:
        return in_dtype_of(_core.softmax(scores, -1, False), products)
    scores = scores + _core.broadcast_to(_additive(_SDPA, mask, False, scores.dtype), scores.shape)
    blind = _core.reduce("max", scores.detach(), -1, True) == -math.inf
    return in_dtype_of(where(blind, 0, _core.softmax(where(blind, 0, scores), -1, False)), products)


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
        packed = self.kdim == self.vdim == embed_dim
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
        self._check_operands(query, key, value)
        batched = query.ndim == 3
        q, k, v = (self._to_heads(x) for x in self._project(query, key, value))
        keys = k.shape[2]
        k, v = self._extend(k, self.bias_k), self._extend(v, self.bias_v)
        extra = k.shape[2] - keys
        if is_causal:
            attn_mask = _future(q.shape[2], keys) if extra else None
        mask = self._merge_masks(attn_mask, key_padding_mask, q, keys, batched)
        if mask is not None and extra:
            mask = _core.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, extra)], "constant", 0)

        causal, dropout_p = is_causal and not extra, self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            weights = dropout(_attention_weights(q, k, mask, None, causal), dropout_p)
            mixed = weights @ v
            weights = weights.mean(axis=1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, dropout_p, causal)
        merged = _core.permute_dims(mixed, (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return self.out_proj(merged.reshape(query.shape)), weights

    def _check_operands(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        axis = 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and (query.ndim == 2 or query.shape[axis] == key.shape[axis])
        ):
            layout = "[batch,] {}, {}" if self.batch_first else "{}, [batch,] {}"
            raise InvalidValueError(
                f"MultiheadAttention: the query, key and value must be ({layout.format('queries', self.embed_dim)}), "
                f"({layout.format('keys', self.kdim)}) and ({layout.format('keys', self.vdim)}), "
                f"not {query.shape}, {key.shape} and {value.shape}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(start, start + self.embed_dim) for start in range(0, 3 * self.embed_dim, self.embed_dim)]
        if packed is not None and query is key is value:
            together = _core.linear(query, packed, bias)
            return [together[..., third] for third in thirds]
        return [
            _core.linear(
                x,
                getattr(self, f"{letter}_proj_weight") if packed is None else packed[third],
                None if bias is None else bias[third],
            )
            for x, letter, third in zip((query, key, value), "qkv", thirds, strict=True)
        ]

    def _to_heads(self, x: Tensor) -> Tensor:
        """As (batch, heads, length, head_dim)."""
        heads = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        if x.ndim == 2:
            return heads.swapaxes(0, 1)[None]
        return _core.permute_dims(heads, (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _extend(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Appends the learned position and the zero position, which every query may see."""
        if learned is not None:
            position = in_dtype_of(learned, x).reshape(self.num_heads, 1, self.head_dim)
            x = _core.concat([x, _core.broadcast_to(position, (x.shape[0], *position.shape))], 2)
        return _core.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)], "constant", 0) if self.add_zero_attn else x

    def _merge_masks(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, batched: bool
    ) -> Tensor | None:
        name = "MultiheadAttention"
        batch, heads, queries, _ = q.shape
        mask = None
        if attn_mask is not None:
            check_shape(name, "attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            mask = _additive(name, attn_mask, True, q.dtype)
            mask = mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys)
        if padding is not None:
            check_shape(name, "key_padding_mask", padding, (batch, keys) if batched else (keys,))
            padding = _additive(name, padding, True, q.dtype).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask
