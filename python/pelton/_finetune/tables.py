"""Texts with labels, from a CSV file as spreadsheets save it."""

import csv
import io
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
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


class _Row(NamedTuple):
    line: int
    cells: list[str]
    # The file's lines that it was read from.
    source: list[str]


def read_examples(content: str, text_column: str | None = None, label_column: str | None = None) -> list[Example]:
    """Labels that differ only in case, in spacing, or as 1 and 1.0 do, are the same."""
    names = [
        [_plain(given).casefold()] if given else usual
        for given, usual in ((text_column, TEXT_COLUMNS), (label_column, LABEL_COLUMNS))
    ]
    examples = [Example(text, label, line) for line, text, label in _rows(content, names)]
    for text, label, line in examples:
        if not (text and label):
            raise InvalidValueError(f"line {line} has no {'label' if text else 'text'}; fill it in or remove it")
    if not examples:
        raise InvalidValueError("it has a header, but no rows")
    spellings = _spellings(examples)
    return [example._replace(label=spellings[example.label]) for example in examples]


def _spellings(examples: list[Example]) -> dict[str, str]:
    """For each label, the shortest way in which the file spells it."""
    spellings, firsts, numbers = dict[str, str](), dict[str, Example](), dict[Decimal, Example]()
    for example in sorted(examples, key=lambda example: len(example.label)):
        key = re.sub(r"^(-?\d+)[.,]00?$", r"\1", example.label.casefold())
        first = firsts.setdefault(key, example)
        spellings[example.label] = first.label
        # 1.1 and 1.10 may be one score, or two sections.
        is_number = re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d{1,3})?", key)
        if is_number and (other := numbers.setdefault(Decimal(key.replace(",", ".")), first)) is not first:
            raise InvalidValueError(
                f"the labels {other.label!r} in line {other.line} and {first.label!r} in line {first.line} are the "
                "same number; spell them alike, or add a letter to tell them apart"
            )
    return spellings


def _plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x1a]", "", cell)).split())


def _table(content: str, delimiter: str) -> tuple[list[_Row], int | None]:
    """The rows up to the line, if any, whose stray quote would swallow text or later rows."""
    lines, table, at = io.StringIO(content, newline="").readlines(), list[_Row](), 0
    while at < len(lines):
        rest = map(lines.__getitem__, range(at, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, end = next(reader), at + reader.line_num
        except csv.Error:
            if delimiter != "\t":
                return table, at + 1
            # Most programs but spreadsheets write their texts between tabs as they are, and so with their quotes.
            cells, end = lines[at].split("\t"), at + 1
        table.append(_Row(at + 1, [*map(_plain, cells)], lines[at:end]))
        at = end
    return table, None


def _check_is_one(row: _Row, columns: Sequence[int]) -> None:
    """Between tabs, a text that begins with a quote and a later one that ends with one look like a quoted cell."""
    ends = (line.split("\t") for line in (row.source[0], row.source[-1]))
    if len(row.source) > 1 and all(at < len(cells) and cells[at].strip('" \r\n') for cells in ends for at in columns):
        raise InvalidValueError(
            f"lines {row.line} to {row.line + len(row.source) - 1} may be several rows, or one with a quoted text; "
            'if several, put their texts in quotes, and write " in them as ""; if one, take the tabs out of its text'
        )


def _rows(content: str, names: Sequence[Sequence[str]]) -> list[tuple[int, str, str]]:
    """Each row's first line and its cells in two columns. The header tells the delimiter, and may follow a title."""
    csv.field_size_limit(len(content) + 1)
    for delimiter in ",;\t|":
        table, broken = _table(content, delimiter)
        folded = [[cell.casefold() for cell in row.cells] for row in table]
        start = next((at for at, row in enumerate(folded) if all(set(own) & set(row) for own in names)), None)
        if start is None:
            continue
        if broken is not None:
            raise InvalidValueError(f'line {broken} has a stray quote; put its text in quotes, and write " in it as ""')
        header, found = folded[start], []
        text, label = (next(header.index(name) for name in own if name in header) for own in names)
        for row, lower in zip(table[start:], folded[start:], strict=True):
            if delimiter == "\t":
                _check_is_one(row, (text, label))
            if any(row.cells[len(header) :]):
                remedy = f"put quotes around a text with {delimiter!r}"
                raise InvalidValueError(f"line {row.line} has more cells than the header; {remedy}")
            if any(row.cells) and lower != header:
                cells = row.cells + [""] * len(header)
                found.append((row.line, cells[text], cells[label]))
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
