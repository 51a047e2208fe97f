"""The system's loader maps a library without looking at its length, and a short one then kills the process."""

import os
import struct
from contextlib import suppress

# Of a little-endian 64-bit file: the offset, the size and the count of the section headers, which come last.
_MAGIC, _HEADER = b"\x7fELF\x02\x01", struct.Struct("<40xQ10xHH")


def is_cut_short(path: str) -> bool:
    with suppress(OSError, ValueError, struct.error):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                header = file.read(_HEADER.size)
            offset, size, count = _HEADER.unpack(header)
            return header.startswith(_MAGIC) and offset + size * count > os.path.getsize(path)
    return False
