"""Texts with labels for finetune_text.py: the standard library's docstrings, or the rows of a CSV file."""

import ast
import csv
import io
import random
import re
import sysconfig
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import chardet

# These are the encodings in which spreadsheets save text.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
MOST_PER_PACKAGE = 250


class Example(NamedTuple):
    text: str
    label: str


def docstrings() -> list[Example]:
    """The first paragraph of each, labelled by its package, and without the words that hold a package's name."""
    library, examples = Path(sysconfig.get_path("stdlib")), []
    giveaway = re.compile(rf"\S*({'|'.join(PACKAGES)})\S*", re.IGNORECASE)
    for package in PACKAGES:
        files = sorted(
            file for file in (library / package).rglob("*.py") if file.parent.name not in ("test", "testmock")
        )
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        documented = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef))
        paragraphs = (giveaway.sub("", (ast.get_docstring(node) or "").split("\n\n")[0]).split() for node in documented)
        texts = sorted({" ".join(words) for words in paragraphs if len(words) >= 5})
        chosen = random.Random(0).sample(texts, min(len(texts), MOST_PER_PACKAGE))
        examples += [Example(text, package) for text in chosen]
    return examples


def read_csv(path: Path, text_column: str, label_column: str) -> list[Example]:
    """Labels that differ only in case or spacing are the same."""
    content, columns = decode(path.read_bytes()), [plain(text_column).casefold(), plain(label_column).casefold()]
    examples, spellings = [], dict[str, str]()
    for line, text, label in rows(content, columns):
        if not (text and label):
            raise ValueError(f"line {line} has no {label_column if text else text_column}; fill it in or remove it")
        examples.append(Example(text, spellings.setdefault(label.casefold(), label)))
    return examples


def plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x1a]", "", cell)).split())


def decode(data: bytes) -> str:
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not a CSV file in UTF-8; save it as one")
    if encoding == "Windows-1252":
        print("The file is not UTF-8, so it is read as Windows-1252.")
    return data.decode(encoding, errors="replace")


def rows(content: str, columns: list[str]) -> list[tuple[int, str, str]]:
    """Each row's line number and its cells in these columns. The header tells the delimiter, and may follow a title."""
    csv.field_size_limit(len(content) + 1)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True)
        table = [(reader.line_num, [*map(plain, row)]) for row in reader]
        folded = [[cell.casefold() for cell in row] for _, row in table]
        start = next((at for at, row in enumerate(folded) if set(columns) <= set(row)), None)
        if start is None:
            continue
        header, found = folded[start], []
        for (line, row), lower in zip(table[start:], folded[start:], strict=True):
            if any(row[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header; put quotes around a text with {delimiter!r}"
                )
            if any(row) and lower != header:
                row += [""] * (len(header) - len(row))
                found.append((line, *(row[header.index(column)] for column in columns)))
        return found
    raise ValueError(f"it has no header with the columns {columns}; name yours with --text-column and --label-column")


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Those to train on, and the fifth of each label that is held out.

    Texts with the same words count once, so that none is on both sides. If their labels differ, they are left out.
    """
    alike, by_label = defaultdict(list), defaultdict(list)
    for example in examples:
        alike[tuple(re.findall(r"\w+", example.text.casefold())) or example.text].append(example)
    for first, *others in alike.values():
        if all(other.label == first.label for other in others):
            by_label[first.label].append(first)
    if scarce := sorted({example.label for example in examples if len(by_label[example.label]) < 2}):
        raise ValueError(f"each label needs two texts of its own, which {scarce[:5]} lack")
    if len(by_label) < 2:
        raise ValueError(f"there must be at least two labels, not {[*by_label]}")
    training, held_out = [], []
    for _, group in sorted(by_label.items()):
        random.Random(0).shuffle(group)
        count = max(1, len(group) // 5)
        held_out += group[:count]
        training += group[count:]
    return training, held_out
