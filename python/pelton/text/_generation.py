"""The loops that continue prompts, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pelton.text._decoder import Decoder
from pelton.text._sampling import Sampler
from pelton.text._sequence import Cache, TokenSequence
from pelton.text._tokenizer import Tokenizer

# Where the last so many tokens have occurred before, what followed them then is the guess.
_REPEAT = 3
# A few tokens take little longer than one, since both wait for the weights. After a right guess, the next is longer.
_GUESSES = (3, 7)
# More rows at a time would gain little speed, and each needs its cache.
_MOST_ROWS = 16
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Rules:
    sampler: Sampler
    most_tokens: int
    end_tokens: frozenset[int]
    stop_strings: tuple[str, ...]


class Continuation:
    """A prompt, and the tokens and the text that follow it so far."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        is_chat: bool,
        rules: Rules,
        room: int,
        generator: np.random.Generator,
    ) -> None:
        self._tokenizer, self._rules, self._generator = tokenizer, rules, generator
        self.tokens, self.is_greedy = list(prompt), rules.sampler.is_greedy
        # The last token is not fed to the model, and so needs no place in its context.
        self._end = min(len(prompt) + rules.most_tokens, room + 1)
        self.is_done = len(prompt) == self._end
        # A token's text depends on those before it, so each is decoded after the latest that have become text.
        # An answer begins a text of its own, and so has no space before its first word.
        self._decoded = (len(prompt) if is_chat else 0, len(prompt))
        self._withheld = ""
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _REPEAT

    def add(self, logits: NDArray[np.float32]) -> str:
        """Chooses the next token, and gives the text that is now certain."""
        token = self._rules.sampler.choose(logits, self.tokens, self._generator)
        if token not in self._rules.end_tokens:
            self.tokens.append(token)
        self.is_done = token in self._rules.end_tokens or len(self.tokens) == self._end
        text, stops = self._withheld + self._new_text(), self._rules.stop_strings
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.is_done = True
            return text[: min(found)]
        starts = range(max(len(text) - max(map(len, stops), default=0), 0), 0 if self.is_done else len(text))
        certain = next((at for at in starts if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self._withheld = text[certain:]
        return text[:certain]

    def _new_text(self) -> str:
        start, end = self._decoded
        known, text = self._tokenizer.decode(self.tokens[start:end]), self._tokenizer.decode(self.tokens[start:])
        if len(text) <= len(known) or (text.endswith(_INCOMPLETE) and not self.is_done):
            return ""
        self._decoded = (end, len(self.tokens))
        return text[len(known) :]

    def guess(self, most: int) -> list[int]:
        """The tokens that may come next, going by a repeat in the text."""
        for position in range(self._indexed, len(self.tokens)):
            self._followers[tuple(self.tokens[position - _REPEAT : position])] = position
        self._indexed = max(self._indexed, len(self.tokens))
        start = self._followers.get(tuple(self.tokens[-_REPEAT:]), len(self.tokens))
        return self.tokens[start : start + min(most, self._end - len(self.tokens) - 1)]


def continue_alone(sequence: TokenSequence, text: Continuation) -> Iterator[str]:
    """It keeps as much of the sequence as the prompt begins with."""
    decoder = sequence._decoder
    # Only the CPU gives a token the same bits however many are computed with it.
    is_exact = decoder._device.type == "cpu" and not decoder._couples_tokens
    may_guess = text.is_greedy and is_exact and not (decoder._continues_by_one or decoder._gives_one)
    sequence.rewind(0 if decoder._couples_tokens else common_length(sequence._tokens, text.tokens[:-1]))
    guesses: list[int] = []
    while not text.is_done:
        rows = sequence._feed([*text.tokens[len(sequence) :], *guesses], len(guesses) + 1).numpy()
        for logits, guess in zip(rows, [*guesses, None], strict=True):
            if piece := text.add(logits):
                yield piece
            if text.is_done or text.tokens[-1] != guess:
                break
        sequence.rewind(min(len(sequence), len(text.tokens) - 1))
        were_right = bool(guesses) and guess is None
        guesses = text.guess(_GUESSES[were_right]) if may_guess else []


def continue_together(decoder: Decoder, texts: Sequence[Continuation]) -> list[str]:
    """Each prompt is read on its own, so that none is padded. Then each step adds a token to all that go on."""
    pieces: dict[Continuation, list[str]] = {text: [] for text in texts}
    waiting = [text for text in reversed(texts) if not text.is_done]
    most_rows = _MOST_ROWS if decoder._takes_batches and not decoder._couples_tokens else 1
    rows: dict[Continuation, tuple[Cache, int]] = {}
    while waiting or rows:
        while waiting and len(rows) < most_rows:
            text, sequence = waiting.pop(), TokenSequence(decoder)
            pieces[text].append(text.add(sequence._feed(text.tokens).numpy()[0]))
            rows |= {} if text.is_done else {text: (sequence._cache, 0)}
        if not rows:
            break
        cache, batch = Cache.joined(list(rows.values())), list(rows)
        rows.clear()
        while not any(text.is_done for text in batch):
            for text, logits in zip(batch, cache.advance([text.tokens[-1:] for text in batch]).numpy(), strict=True):
                pieces[text].append(text.add(logits[0]))
        rows = {text: (cache, row) for row, text in enumerate(batch) if not text.is_done}
    return ["".join(pieces[text]) for text in texts]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
