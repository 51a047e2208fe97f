"""The text of a data file."""

from pathlib import Path

import chardet

from pelton.errors import InvalidValueError

# These are the encodings in which spreadsheets and editors save text.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InvalidValueError("it is not text in UTF-8; save it as that")
    if encoding == "Windows-1252":
        print("The file is not UTF-8, so it is read as Windows-1252.")
    return data.decode(encoding, errors="replace")
