"""Texts with labels, from a CSV file as spreadsheets save it."""

import csv
import io
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pelton.errors import InvalidValueError

# The first of these that a header has is the column.
TEXT_COLUMNS = ("text", "sentence", "utterance", "message", "review", "content")
LABEL_COLUMNS = ("label", "intent", "category", "class", "sentiment", "topic")
# So many held-out texts measure an accuracy to about two points. They are at most a fifth of a small file.
_HELD_OUT = 400


class Example(NamedTuple):
    text: str
    label: str
    line: int


def read_examples(content: str, text_column: str | None = None, label_column: str | None = None) -> list[Example]:
    """Labels that differ only in case or spacing are the same."""
    names = [
        [_plain(given).casefold()] if given else usual
        for given, usual in ((text_column, TEXT_COLUMNS), (label_column, LABEL_COLUMNS))
    ]
    examples, spellings = [], dict[str, str]()
    for line, text, label in _rows(content, names):
        if not (text and label):
            raise InvalidValueError(f"line {line} has no {'label' if text else 'text'}; fill it in or remove it")
        examples.append(Example(text, spellings.setdefault(label.casefold(), label), line))
    if not examples:
        raise InvalidValueError("it has a header, but no rows")
    return examples


def _plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x1a]", "", cell)).split())


def _table(content: str, delimiter: str) -> tuple[list[tuple[int, list[str]]], int | None]:
    """Each row with its first line, up to the line, if any, whose stray quote would swallow text or later rows."""
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    table, line = [], 1
    try:
        for row in reader:
            table.append((line, [*map(_plain, row)]))
            line = reader.line_num + 1
    except csv.Error:
        return table, line
    return table, None


def _rows(content: str, names: Sequence[Sequence[str]]) -> list[tuple[int, str, str]]:
    """Each row's first line and its cells in two columns. The header tells the delimiter, and may follow a title."""
    csv.field_size_limit(len(content) + 1)
    for delimiter in ",;\t|":
        table, broken = _table(content, delimiter)
        folded = [[cell.casefold() for cell in row] for _, row in table]
        start = next((at for at, row in enumerate(folded) if all(set(own) & set(row) for own in names)), None)
        if start is None:
            continue
        if broken is not None:
            raise InvalidValueError(f'line {broken} has a stray quote; put its text in quotes, and write " in it as ""')
        header, found = folded[start], []
        text, label = (next(header.index(name) for name in own if name in header) for own in names)
        for (line, row), lower in zip(table[start:], folded[start:], strict=True):
            if any(row[len(header) :]):
                remedy = f"put quotes around a text with {delimiter!r}"
                raise InvalidValueError(f"line {line} has more cells than the header; {remedy}")
            if any(row) and lower != header:
                row += [""] * (len(header) - len(row))
                found.append((line, row[text], row[label]))
        return found
    wanted = [own[0] for own in names]
    raise InvalidValueError(
        f"an encoder needs a CSV file, and this has no header with the columns {wanted}; "
        "name yours with --text-column and --label-column"
    )


def split(examples: list[Example], holds_out: bool) -> tuple[list[Example], list[Example]]:
    """Those to train on, and a part of each label that is held out.

    A label's texts with the same words stay together, so that none is on both sides.
    """
    alike, by_label = defaultdict(list), defaultdict(list)
    for example in examples:
        alike[example.label, tuple(re.findall(r"\w+", example.text.casefold())) or example.text].append(example)
    for (label, _), texts in alike.items():
        by_label[label].append(texts)
    if scarce := {example.label: example.line for example in examples if len(by_label[example.label]) < 2}:
        where = ", ".join(f"{label!r} in line {line}" for label, line in [*scarce.items()][:5])
        raise InvalidValueError(f"each label needs two texts of its own, which these lack: {where}")
    if len(by_label) < 2:
        raise InvalidValueError(f"there must be at least two labels, not {[*by_label]}")
    training, held_out, share = [], [], min(1 / 5, _HELD_OUT / len(examples))
    for _, group in sorted(by_label.items()):
        random.Random(0).shuffle(group)
        count = max(1, int(len(group) * share)) if holds_out else 0
        held_out += [example for texts in group[:count] for example in texts]
        training += [example for texts in group[count:] for example in texts]
    return training, held_out
