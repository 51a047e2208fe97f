"""A language model, as its users see it."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pelton import _core
from pelton._array.random import randint
from pelton._core import Tensor
from pelton._io import files
from pelton._state.devices import DeviceLike, default_device
from pelton._utils.caching import cached_property
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.onnx._folders import Folder, open_folder
from pelton.onnx._storage import open_model
from pelton.text._decoder import Decoder
from pelton.text._generation import Continuation, Rules, continue_alone, continue_together
from pelton.text._loss import mean_loss
from pelton.text._sampling import Sampler
from pelton.text._sequence import TokenSequence, checked_tokens
from pelton.text._tokenizer import Messages, Tokenizer

Prompt: TypeAlias = str | Messages


def load(folder_or_hub_name: files.Path, file: str | None = None, device: DeviceLike = None) -> "LanguageModel":
    """An ONNX decoder and its tokenizer, from a folder or the Hugging Face hub. `file` picks among .onnx files."""
    folder = open_folder(folder_or_hub_name, file)
    model = LanguageModel(open_model(folder.model), folder)
    return model if device is None else model.to(device)


class LanguageModel(Decoder):
    """What `load` returns: a module like those of `pelton.onnx.load` that also writes text. Threads may share it."""

    def __init__(self, model: _core.OnnxModel, folder: Folder) -> None:
        super().__init__(model, folder)
        self._folder, self._tokenizer = folder, Tokenizer(folder)
        sources = [folder.settings(name) for name in ("generation_config.json", "config.json")]
        sources.append(folder.settings("genai_config.json").get("model", {}))
        ends = [self._tokenizer.end, *(source.get("eos_token_id") for source in sources)]
        listed = (token for end in ends for token in (end if isinstance(end, list) else [end]))
        self._end_tokens = [token for token in listed if isinstance(token, int)]

    def start(self) -> TokenSequence:
        """An empty sequence, which gives the logits of the next token as it is fed."""
        return TokenSequence(self)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 256,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        stop_strings: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> str | list[str]:
        """The text that follows a str, or the answer to a list of chat messages. A list of prompts gives a list.

        The text ends at an end token, before a stop string, after `max_new_tokens`, or when the context is full.
        Without a `seed`, sampling follows `pelton.manual_seed`.
        """
        sampler = Sampler(do_sample, temperature, top_k, top_p, repetition_penalty)
        if _is_one_prompt(prompt):
            return "".join(self._pieces(self._begin([prompt], sampler, max_new_tokens, stop_strings, seed)[0]))
        return continue_together(self, self._begin(prompt, sampler, max_new_tokens, stop_strings, seed))

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        stop_strings: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> Iterator[str]:
        """What `generate` gives for one prompt, piece by piece."""
        sampler = Sampler(do_sample, temperature, top_k, top_p, repetition_penalty)
        return self._pieces(self._begin([prompt], sampler, max_new_tokens, stop_strings, seed)[0])

    def _begin(
        self,
        prompts: Sequence[Any],
        sampler: Sampler,
        most_tokens: int,
        stops: str | Sequence[str],
        seed: int | None,
    ) -> list[Continuation]:
        stops = (stops,) if isinstance(stops, str) else tuple(stops or ())
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InvalidValueError(f"stop_strings must be strings that are not empty, not {stops!r}")
        for name, number in ("max_new_tokens", most_tokens), ("seed", seed or 0):
            if not (isinstance(number, Integral) and number >= 0):
                raise InvalidValueError(f"{name} must be a whole number, 0 or more, not {number!r}")
        tokens = [checked_tokens(self, self._encode(prompt)) for prompt in prompts]
        if seed is None:
            seed = 0 if sampler.is_greedy else int(randint(0, 1 << 62, ()).item())
        rules = Rules(sampler, most_tokens, frozenset(self._end_tokens), stops)
        generators = (np.random.default_rng([seed, row]) for row in range(len(tokens)))
        return [
            Continuation(self._tokenizer, own, not isinstance(prompt, str), rules, self._context, next(generators))
            for prompt, own in zip(prompts, tokens, strict=True)
        ]

    def _encode(self, prompt: Prompt) -> list[int]:
        if not _is_one_prompt(prompt):
            raise DTypeError("a prompt is a str, or a list of messages such as {'role': 'user', 'content': 'Hello'}")
        tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else self._tokenizer.encode_chat(prompt)
        if not tokens:
            raise InvalidValueError("the prompt is empty, and this model needs a token to begin with")
        return tokens

    @cached_property
    def _idle(self) -> list[tuple[TokenSequence, _core.ValueStamp]]:
        """The latest text's sequence, for the next turn of a chat, and the weights that its cache was made with."""
        return []

    def _pieces(self, text: Continuation) -> Iterator[str]:
        weights = [*self.parameters(), *self.buffers()]
        try:
            sequence, stamp = self._idle.pop()
        except IndexError:
            stamp = None
        if stamp is None or not stamp.holds(weights):
            sequence, stamp = self.start(), _core.ValueStamp(weights)
        yield from continue_alone(sequence, text)
        self._idle[:] = [(sequence, stamp)]

    def add_lora(self, rank: int, alpha: float | None = None, match: str | Sequence[str] | None = None) -> list[str]:
        """The same as `pelton.add_lora`. By default it adapts the linear layers of the blocks, and so not the head."""
        if match is None:
            inner = (matrix for matrix in self._matrices() if self._vocabulary not in (matrix.outputs, matrix.inputs))
            match = [glob.escape(matrix.name) for matrix in inner] or "*"
        return super().add_lora(rank, alpha, match)

    def loss(self, input_ids: Any, attention_mask: Any = None, labels: Any = None) -> Tensor:
        """The mean cross-entropy of each label, given the tokens before it. Labels of -100, and padding, are left out.

        The labels are the tokens by default. This runs compiled programs, so it needs no `jit`, and cannot be in one.
        """
        if _core.is_tracing():
            raise UnsupportedError("loss: it skips each row's padding, and is compiled already; call it outside jit")
        with default_device(self._device):
            return mean_loss(self, input_ids, attention_mask, labels)

    def save(self, folder: files.Path, external_data: bool | None = None) -> None:  # type: ignore[override, unused-ignore]
        """Writes a folder like the one that was loaded, with the present weights. Its first runtime still runs it."""
        with self._folder.saving(Path(files.as_path(folder, "save"))) as model:
            super().save(model, external_data)


def _is_one_prompt(prompt: object) -> bool:
    if not isinstance(prompt, Sequence):
        raise DTypeError(f"a prompt is a str or a list of messages, not {type(prompt).__name__}")
    return isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], Mapping))
