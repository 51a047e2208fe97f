"""Chats with a language model, or answers one prompt.

In a chat, Ctrl-C ends an answer, and Ctrl-D ends the chat. If the input is no terminal, each of its lines is a turn.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import pelton as pt
from pelton._cli import arguments
from pelton._terminal.tables import printable
from pelton.errors import InvalidValueError

if TYPE_CHECKING:
    from pelton.text import LanguageModel

# A model's words are printed, so they must not be able to steer a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_source(parser)
    arguments.declare_device(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: chat")
    parser.add_argument("--system", metavar="TEXT", help="instructions that hold for the whole chat")
    parser.add_argument("--max-new-tokens", type=arguments.count, default=512, metavar="N", help="(default: 512)")
    parser.add_argument("--temperature", type=_temperature, metavar="T", help="default: 0, for the likeliest tokens")
    parser.add_argument("--seed", type=arguments.seed, metavar="N", help="for sampling")


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a number, 0 or more, not {text!r}")


def run(options: argparse.Namespace) -> None:
    model = pt.text.load(options.model, options.file, options.device)
    if options.seed is not None:
        pt.manual_seed(options.seed)
    system = [{"role": "system", "content": options.system}] if options.system else []
    if options.prompt is not None:
        _answer(model, [*system, {"role": "user", "content": options.prompt}], options, [])
        return
    turns: list[dict[str, str]] = []
    for line in _lines():
        turns.append({"role": "user", "content": line})
        room = model._context - min(options.max_new_tokens, model._context // 2)
        while len(turns) > 1 and len(model._encode(_prompt(model, system + turns))) > room:
            print("(The context is full, so the oldest turn is forgotten.)", file=sys.stderr)
            del turns[:2]
        pieces: list[str] = []
        try:
            _answer(model, system + turns, options, pieces)
        except (KeyboardInterrupt, InvalidValueError) as error:
            if not sys.stdin.isatty():
                raise
            if isinstance(error, InvalidValueError):
                print(printable(str(error)), file=sys.stderr)
                turns.pop()
                continue
        turns.append({"role": "assistant", "content": "".join(pieces)})


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its editing keys)
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _prompt(model: "LanguageModel", messages: list[dict[str, str]]) -> str | list[dict[str, str]]:
    """A model that has no template for chats continues the text."""
    tokenizer = model._tokenizer
    return messages if tokenizer.has_template else "\n".join(tokenizer.as_text(one["content"]) for one in messages)


def _answer(
    model: "LanguageModel", messages: list[dict[str, str]], options: argparse.Namespace, pieces: list[str]
) -> None:
    """It adds to `pieces` as it goes, so that an interrupted answer is kept."""
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {}
    stream = model.stream(_prompt(model, messages), options.max_new_tokens, **sampling)
    try:
        for piece in stream:
            pieces.append(piece)
            print(_CONTROL.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    finally:
        print()
