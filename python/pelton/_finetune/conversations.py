"""What a decoder learns from: the rows of a JSONL file, as tokens with labels on the answers."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pelton.errors import Error, InvalidValueError
from pelton.text._generation import common_length
from pelton.text._loss import IGNORED
from pelton.text._tokenizer import Tokenizer

_FORMS = 'an object with "messages", with "prompt" and "completion", or with "text"'
_TEXT_KEYS = ("prompt", "completion", "text", "content")
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
_SEPARATOR = re.compile(r"[\s\ufeff\x1a]*,?[\s\ufeff\x1a]*")


class Example(NamedTuple):
    tokens: list[int]
    labels: list[int]


class _Decimal(float):
    """A number that keeps its spelling, such as 4.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def read_examples(content: str, tokenizer: Tokenizer, context: int) -> list[Example]:
    examples = []
    for line, row in _objects(re.sub("\r\n?", "\n", content)):
        try:
            example = _example(_fields(row), tokenizer)
            if all(label == IGNORED for label in example.labels[1:]):
                raise InvalidValueError("it has no answer to learn")
            if len(example.tokens) > context:
                raise InvalidValueError(f"its {len(example.tokens):,} tokens exceed the model's context of {context:,}")
        except Error as error:
            raise InvalidValueError(f"line {line}: {error}") from None
        examples.append(example)
    if not examples:
        raise InvalidValueError(f"it is empty; each line must be {_FORMS}")
    return examples


def _objects(content: str) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it begins. A value may take several lines, and all may be in one list."""
    if wrapped := re.fullmatch(r"([\s\ufeff]*)\[(\s*\{.*)\]\s*", content, re.DOTALL):
        content = wrapped[1] + wrapped[2]
    decoder, line, counted = json.JSONDecoder(parse_float=_Decimal), 1, 0
    at = len((_BLANK.match(content) or [""])[0])
    while at < len(content):
        line, counted = line + content.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(content, at)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise InvalidValueError(
                f"line {line} is not JSON ({cause}); a decoder needs {_FORMS} in each line"
            ) from None
        yield line, value
        at += len((_SEPARATOR.match(content, at) or [""])[0])


def _fields(value: Any) -> dict[str, Any]:
    """Keys count in any letter case, a null is no value, and a number in place of a text is that text."""
    if not isinstance(value, dict):
        raise InvalidValueError(f"it has {json.dumps(value)[:40]} in place of an object")
    fields = {key.strip().casefold(): item for key, item in value.items() if item is not None}
    return fields | {key: str(fields[key]) for key in _TEXT_KEYS if type(fields.get(key)) in (int, _Decimal)}


def _example(row: dict[str, Any], tokenizer: Tokenizer) -> Example:
    end = [] if tokenizer.end is None else [tokenizer.end]
    if "messages" in row:
        return _chat(_messages(row["messages"], None), 0, tokenizer)
    if "prompt" in row and "completion" in row:
        prompt, completion = row["prompt"], row["completion"]
        if tokenizer.has_template or not (isinstance(prompt, str) and isinstance(completion, str)):
            asked = _messages(prompt, "user")
            return _chat([*asked, *_messages(completion, "assistant")], len(asked), tokenizer)
        tokens = tokenizer.encode(tokenizer.as_text(prompt + _filled(completion))) + end
        start = common_length(tokenizer.encode(tokenizer.as_text(prompt)), tokens)
        return Example(tokens, [IGNORED] * start + tokens[start:])
    if "text" not in row:
        raise InvalidValueError(f"it must be {_FORMS}, but has the keys {[*row][:6]}")
    tokens = tokenizer.encode(_filled(row["text"]))
    tokens += [] if tokens[-1:] == end else end
    return Example(tokens, tokens)


def _filled(text: Any) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise InvalidValueError(f"it has {json.dumps(text)[:40]} in place of a text to learn")
    return text


def _messages(given: Any, role_of_text: str | None) -> list[dict[str, Any]]:
    if isinstance(given, str) and role_of_text:
        given = [{"role": role_of_text, "content": given}]
    if not isinstance(given, list):
        raise InvalidValueError(
            f"it has {json.dumps(given)[:40]} in place of {'a text' if role_of_text else 'a list of messages'}"
        )
    messages = [*map(_fields, given)]
    for message in messages:
        if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
            raise InvalidValueError('each message needs the strings "role" and "content"')
        message["role"] = message["role"].strip().casefold()
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise InvalidValueError(f"the role {message['role']!r} is none of system, user, assistant and tool")
        if message["role"] == "assistant":
            _filled(message["content"])
    return messages


def _chat(messages: list[dict[str, Any]], first_answer: int, tokenizer: Tokenizer) -> Example:
    """An answer is what the template adds for an assistant's message, after the words that ask for one."""
    tokens = tokenizer.encode_chat(messages, False)
    labels = [IGNORED] * len(tokens)
    for at in range(max(first_answer, 1), len(messages)):
        if messages[at]["role"] == "assistant" and messages[at].get("weight") != 0:
            start = common_length(tokenizer.encode_chat(messages[:at]), tokens)
            own, rest = tokenizer.encode_chat(messages[: at + 1], False)[start:], tokens[start:]
            # Some templates put something before or after the last answer alone, such as an empty thought.
            tail = next(count for count in range(len(own), -1, -1) if own[len(own) - count :] == rest[:count])
            end = start + max(common_length(own, rest), tail)
            labels[start:end] = tokens[start:end]
    return Example(tokens, labels)
