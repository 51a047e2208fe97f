"""Gives each of the fuzzer's inputs to the real reader, and tells the fuzzer which of the reader's lines it reached."""

import contextlib
import ctypes
import hashlib
import io
import os
import struct
import sys
import zlib

import pelton as pt
from pelton._io import serialization
from pelton._jit import storage

PACKAGE = os.path.dirname(pt.__file__)


class Harness:
    def __init__(self, counters_address, counter_count):
        self.counters = (ctypes.c_uint8 * counter_count).from_address(counters_address)
        self.file_numbers = {}

    def __call__(self, data):
        sys.settrace(self.on_call)
        try:
            with contextlib.suppress(pt.Error):
                load(as_file(data))
        finally:
            sys.settrace(None)

    def on_call(self, frame, event, argument):
        name = frame.f_code.co_filename
        if not name.startswith(PACKAGE):
            return None
        if name not in self.file_numbers:
            self.file_numbers[name] = zlib.crc32(name.encode())
        counters, file_number, previous = self.counters, self.file_numbers[name], 0

        def on_line(frame, event, argument):
            nonlocal previous
            line = frame.f_lineno or 0
            at, previous = (file_number + previous * 1021 + line) % len(counters), line
            counters[at] = min(counters[at] + 1, 255)
            return on_line

        return on_line


def as_file(data):
    """An input may be a header, a zero and the data. It gets its size here, so that it can change its length."""
    if not data.startswith(b"{"):
        return data
    header, _, rest = data.partition(b"\0")
    return struct.pack("<Q", len(header)) + header + rest


def load(data):
    state = serialization.read(io.BytesIO(data), len(data))
    if isinstance(state, dict) and "program" in state:
        # An executable's file is such a state in an envelope, whose checksum no fuzzer would find.
        body = storage._OPENING.pack(storage._MAGIC, storage._VERSION) + data
        pt.Executable(storage.load(io.BytesIO(body + hashlib.sha256(body).digest())))
