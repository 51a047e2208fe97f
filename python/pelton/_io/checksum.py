"""The checksums of `save`. Each object in a file's header carries a checksum and the version of the format.

A tensor's checksum covers its name, dtype, shape and bytes. It is stored in the tensor's header entry, where other
readers ignore it, and where a tool that rewrites the tensors leaves no stale checksum behind. The version and the CRC
are two fields, so damage to the key of either cannot make a file look as if it had no checksum.
"""

import json
import zlib
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from pelton.errors import InvalidValueError

VERSION = 2
VERSION_KEY = "pelton.version"
CHECKSUM_KEY = "pelton.crc32"


class Checksum:
    """The CRC-32 of a description, as compact JSON in ASCII, and of the bytes that follow it."""

    def __init__(self, *description: object) -> None:
        self._value = zlib.crc32(json.dumps(description, separators=(",", ":")).encode())

    def update(self, data: bytes | memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def fields(self) -> dict[str, str]:
        return {VERSION_KEY: str(VERSION), CHECKSUM_KEY: f"{self._value:08x}"}

    def verify(self, stored: Mapping[str, Any], subject: str) -> None:
        _check_version(stored.get(VERSION_KEY))
        if stored != self.fields():
            raise InvalidValueError(f"it is corrupt: the checksum of {subject} does not match; use another copy")


def stored_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The version and CRC fields of a header object. Files that other libraries wrote have neither."""
    return {key: fields[key] for key in (VERSION_KEY, CHECKSUM_KEY) if key in fields}


def _check_version(version: object) -> None:
    if not (isinstance(version, str) and version.isdecimal() and len(version) < 10 and int(version) > 0):
        raise InvalidValueError(f"the header is corrupt: {VERSION_KEY} is {brief(version)}")
    if int(version) > VERSION:
        raise InvalidValueError(f"it has format version {version}, and this Pelton reads {VERSION}; upgrade Pelton")
