"""An ONNX file as a decoder: which of its inputs and outputs mean what, and the compiled programs that run it."""

import re
from typing import Any, NamedTuple

from pelton import _core
from pelton._array.creation import arange, full, ones_like, zeros
from pelton._array.dtypes import float32
from pelton._core import Device, DType, Tensor
from pelton._jit.function import jit
from pelton._state.devices import get_default_device
from pelton._utils.caching import cached_property
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.nn import functional as F
from pelton.nn._adapters import SUFFIXES
from pelton.onnx._folders import Folder
from pelton.onnx._graph import Graph
from pelton.onnx._module import OnnxModule
from pelton.onnx._ports import element_of

# A "merged" file has two graphs, for the first tokens and for those after a past, in an `If` on this input.
_HAS_PAST = "use_cache_branch"
_PLAIN_INPUTS = ("input_ids", "attention_mask", "position_ids", _HAS_PAST)
_PAST = re.compile(r"past(_key_values)?")
# These round a whole tensor by its range, so a token's result depends on the tokens that are computed with it.
_COUPLING_OPERATORS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length")
_ANY_CONTEXT = 1 << 30


class CachePort(NamedTuple):
    """The keys or the values of one layer: `(batch, heads, tokens, width)`."""

    past: str
    present: int
    heads: int
    width: int
    dtype: DType


def is_decoder(model: _core.OnnxModel) -> bool:
    return any(_PAST.match(name) for name, *_ in model.inputs)


class Decoder(OnnxModule):
    """It knows the conventions by which exporters name inputs and outputs, and nothing of any architecture."""

    def __init__(self, model: _core.OnnxModel, folder: Folder) -> None:
        super().__init__(Graph(model, None))
        config, genai = folder.settings("config.json"), folder.settings("genai_config.json").get("model", {})
        shapes = {name: shape or [] for name, _, shape, _ in (*model.inputs, *model.outputs)}
        unknown = [name for name in self.input_names if name not in _PLAIN_INPUTS and not _PAST.match(name)]
        if unknown or not is_decoder(model) or "input_ids" not in self.input_names or "logits" not in self.output_names:
            raise UnsupportedError(
                f"{str(folder.model)!r} is no decoder with a cache, from input_ids and past_key_values to "
                f"logits; its inputs are {(unknown or self.input_names)[:6]}"
            )
        self._logits = self.output_names.index("logits")
        width = genai.get("decoder", {}).get("head_size") or config.get("head_dim")
        self._ports = [self._cache_port(port, width) for port in model.inputs if _PAST.match(port[0])]
        operators = model.operators
        # Such a file writes each token at its place in a buffer. Any other concatenates it to the past.
        self._has_buffers = "GroupQueryAttention" in operators
        self._couples_tokens = bool(operators & _COUPLING_OPERATORS)
        # After a past, such a file may have a mask that is right for one token only.
        self._continues_by_one = _HAS_PAST in self.input_names or "MultiHeadAttention" in operators
        self._takes_one = shapes["input_ids"][1:] == [1]
        self._gives_one = self._takes_one or shapes["logits"][1:-1] == [1] or len(shapes["logits"]) == 2
        self._takes_batches = shapes["input_ids"][:1] != [1] and "attention_mask" in self.input_names
        sizes = [*shapes["logits"][-1:], genai.get("vocab_size"), config.get("vocab_size")]
        self._vocabulary: int | None = next((size for size in sizes if isinstance(size, int)), None)
        limits = [genai.get("context_length"), *map(config.get, _CONTEXT_KEYS)]
        self._context: int = next((limit for limit in limits if isinstance(limit, int)), _ANY_CONTEXT)

    def _cache_port(self, port: tuple[str, str, Any, bool], width: Any) -> CachePort:
        name, declared, shape, _ = port
        present = _PAST.sub("present", name, count=1)
        if present not in self.output_names or len(shape or ()) != 4:
            raise UnsupportedError(
                f"the input {name!r} must be (batch, heads, tokens, width), with the output {present!r}"
            )
        heads, width = shape[1], shape[3] if isinstance(shape[3], int) else width
        if not (isinstance(heads, int) and isinstance(width, int)):
            raise InvalidValueError(f"neither the file nor its configuration gives the heads and the width of {name!r}")
        return CachePort(name, self.output_names.index(present), heads, width, _core.DTYPES[str(element_of(declared))])

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles its own programs."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    @property
    def _device(self) -> Device:
        return getattr(self, self._keys[0]).device if self._keys else get_default_device()

    def _empty_caches(self, rows: int) -> list[Tensor]:
        shapes = [((rows, port.heads, 0, port.width), self._precision(port.dtype)) for port in self._ports]
        return [zeros(shape, dtype, device=self._device) for shape, dtype in shapes]

    def _body(
        self, ids: Tensor, mask: Tensor, positions: Tensor, pasts: list[Tensor], has_past: bool, training: bool
    ) -> list[Tensor]:
        """The outputs, with the input of the head in place of the logits."""
        given = dict(zip(_PLAIN_INPUTS, (ids, mask, positions, full((1,), has_past)), strict=True))
        feed = {name: value for name, value in given.items() if name in self.input_names}
        feed |= {port.past: past for port, past in zip(self._ports, pasts, strict=True)}
        converted = self._graph.inputs.feed(feed, self._as_input)
        return self._graph.assuming(_HAS_PAST, has_past).forward(
            converted, self._state(), training, False, self._logits
        )

    def _head(self, hidden: Tensor, has_past: bool = True) -> Tensor:
        return self._graph.assuming(_HAS_PAST, has_past).head(self._logits, hidden, self._state()).astype(float32)

    def _beyond_loss(self) -> list[str]:
        """The weights that are to train, but that only the branch after a past reads. A loss never takes that one."""
        first, later = (self._graph.assuming(_HAS_PAST, has_past).are_read() for has_past in (False, True))
        keys = (key for key, in_first, in_later in zip(self._keys, first, later, strict=True) if in_later > in_first)
        names = (key + suffix for key in keys for suffix in ("", *SUFFIXES))
        return [name for name in names if name in self._roles and getattr(self, name).requires_grad]

    def _step(
        self, ids: Tensor, lengths: Tensor, caches: list[Tensor], held: int, wanted: int, has_past: bool
    ) -> Tensor:
        """Writes the tokens into the caches, and gives the logits after the last `wanted` of them.

        Each row has `lengths` tokens so far. In a buffer they come first. Otherwise they end at the position `held`.
        """
        # A first branch may ignore the buffers that it is given, and give only the new tokens' keys and values.
        count, held, in_buffers = ids.shape[1], held if has_past else 0, self._has_buffers and has_past
        if in_buffers:
            pasts, mask = caches, arange(caches[0].shape[2]) < lengths[:, None] + count
        else:
            pasts = [cache[:, :, :held] for cache in caches]
            mask = arange(held + count) >= held - lengths[:, None]
        outputs = self._body(ids, mask, lengths[:, None] + arange(count), pasts, has_past, False)
        for cache, port in zip(caches, self._ports, strict=True):
            (cache if in_buffers else cache[:, :, : held + count]).copy_(outputs[port.present])
        if self._gives_one:
            return self._head(outputs[self._logits], has_past).reshape(ids.shape[0], 1, -1)
        return self._head(outputs[self._logits][:, count - wanted :], has_past)

    @cached_property
    def _compiled_step(self) -> Any:
        sizes = {"ids": {0: "batch", 1: "tokens"}, "lengths": {0: "batch"}, "caches": {0: "batch", 2: "capacity"}}
        return jit(self._step, dynamic=sizes | {"held": "held", "wanted": "wanted"})

    def _hidden(self, ids: Tensor) -> Tensor:
        """The input of the head at each position of one whole sequence."""
        positions = arange(ids.shape[1])[None]
        outputs = self._body(ids, ones_like(ids), positions, self._empty_caches(1), False, self.training)
        return outputs[self._logits]

    @cached_property
    def _compiled_hidden(self) -> Any:
        return jit(self._hidden, dynamic={"ids": {1: "tokens"}})

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self._head(hidden[None], has_past=False)[0], targets, reduction="sum")

    @cached_property
    def _compiled_loss(self) -> Any:
        return jit(self._summed_loss, dynamic={"hidden": {0: "rows"}, "targets": {0: "rows"}})
