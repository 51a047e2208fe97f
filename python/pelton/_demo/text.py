"""Getting text to learn from, and numbering its characters."""

import codecs
import re
import unicodedata
from typing import NamedTuple

import chardet
import numpy as np
from numpy.typing import NDArray

from pelton.errors import InvalidValueError

MIN_CHARACTERS = 1000
# Several times what the demo has time to read.
MAX_BYTES = 16_000_000
MAX_ALPHABET = 4096

_UNKNOWN = "\N{REPLACEMENT CHARACTER}"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# The sample is printed, so it must not be able to steer a terminal.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")


class Text(NamedTuple):
    characters: str
    source: str


def python_reference() -> Text:
    """What `help()` says about the language."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InvalidValueError("this Python lacks pydoc_data; name a text file to learn from") from None
    # Topics repeat each other's paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    without_tables = (paragraph for paragraph in paragraphs if not paragraph.lstrip().startswith("+--"))
    return Text("\n\n".join(without_tables), "Python's language reference")


def read(path: str) -> Text:
    """The beginning of a text file in any common encoding, with plain line ends."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES)
        is_whole = not file.read(1)
    detected = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    if (encoding := detected["encoding"]) is None:
        raise InvalidValueError(f"{path} is not plain text; unpack it, or export it as a UTF-8 .txt file")
    text = codecs.getincrementaldecoder(encoding)(errors="replace").decode(data, final=is_whole)
    text = unicodedata.normalize("NFC", _UNPRINTABLE.sub("", re.sub("\r+\n|\r+", _line_ends, text)))
    if not text.strip():
        raise InvalidValueError(f"{path} is empty; name a file with some text, or none for the built-in text")
    if len(text) < MIN_CHARACTERS:
        raise InvalidValueError(
            f"{path} has only {len(text):,} characters; the demo needs {MIN_CHARACTERS:,}, and does best with 300,000"
        )
    source = path if is_whole else f"the first {MAX_BYTES // 10**6} MB of {path}"
    if encoding == "Windows-1252":
        source += " (not UTF-8, so read as Windows-1252; convert it if the sample looks garbled)"
    return Text(text, source)


def _line_ends(run: re.Match[str]) -> str:
    return "\n" if run[0].endswith("\n") else "\n" * len(run[0])


def tokenize(text: str) -> tuple[str, NDArray[np.int32]]:
    """An alphabet, and the place of each character in it. If there are too many, the rarest share one place."""
    points = np.frombuffer(text.encode("utf-32-le"), "<i4")
    counts = np.bincount(points)
    common = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    alphabet = "".join(map(chr, common[:MAX_ALPHABET])) + _UNKNOWN * (len(common) > MAX_ALPHABET)
    places = np.zeros(len(counts), np.int32)
    places[common] = np.minimum(np.arange(len(common)), MAX_ALPHABET)
    return alphabet, places[points]
