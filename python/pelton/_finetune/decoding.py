"""The text of a data file."""

import re
from pathlib import Path

import chardet

from pelton.errors import InvalidValueError

# These are the encodings in which spreadsheets and editors save text.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    if (encoding := found["encoding"]) is None:
        raise InvalidValueError("it is not text in UTF-8; save it as that")
    try:
        if encoding == "Windows-1252":
            # A line in UTF-8 would be garbled, so a file that has one must be UTF-8 throughout.
            if any(not line.isascii() and line.decode(errors="ignore").encode() == line for line in data.splitlines()):
                data.decode()
            print("The file is not UTF-8, so it is read as Windows-1252.")
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(re.split("\r\n?|\n", error.object[: error.start].decode(error.encoding)))
        problem = f"line {line} is not in {error.encoding.upper()}, though others are"
        raise InvalidValueError(f"{problem}; type it again, and save the file as UTF-8") from None
