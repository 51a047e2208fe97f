"""Getting text to learn from, and numbering its characters."""

import codecs
import re
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pelton.errors import InvalidValueError

MIN_CHARACTERS = 1000
# Several times what the demo has time to read.
MAX_BYTES = 16_000_000
MAX_ALPHABET = 4096

_UNKNOWN = "\N{REPLACEMENT CHARACTER}"
# The mark of UTF-32 begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16"),
    ((codecs.BOM_UTF8,), "UTF-8"),
)
_NEVER_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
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
    encoding = _guess_encoding(data)
    text = codecs.getincrementaldecoder(encoding)(errors="replace").decode(data, final=is_whole)
    if _NEVER_IN_TEXT.subn("", text)[1] > len(text) / 100:
        raise InvalidValueError(f"{path} is not plain text; unpack it, or export it as a UTF-8 .txt file")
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


def _guess_encoding(data: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and line ends: zeros, at every second byte only.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) / 50, 10 * min(even, odd)):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    # Other encodings seldom form valid UTF-8 by chance, so a few bad bytes among many good ones are mere damage.
    text = codecs.getincrementaldecoder("UTF-8")(errors="replace").decode(data)
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return "UTF-8" if text.count(_UNKNOWN) <= beyond_ascii / 2 else "Windows-1252"


def tokenize(text: str) -> tuple[str, NDArray[np.int32]]:
    """An alphabet, and the place of each character in it. If there are too many, the rarest share one place."""
    points = np.frombuffer(text.encode("utf-32-le"), "<i4")
    counts = np.bincount(points)
    common = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    alphabet = "".join(map(chr, common[:MAX_ALPHABET])) + _UNKNOWN * (len(common) > MAX_ALPHABET)
    places = np.zeros(len(counts), np.int32)
    places[common] = np.minimum(np.arange(len(common)), MAX_ALPHABET)
    return alphabet, places[points]
