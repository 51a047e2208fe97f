"""Opening users' files. Writing is atomic: a reader finds either the whole old file or the whole new one."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeAlias

from pelton import _core
from pelton.errors import DTypeError, InvalidValueError, OutOfMemoryError, UnsupportedError

Path: TypeAlias = str | os.PathLike[str]

_DESCRIPTORS = "/proc/self/fd"


def as_path(path: object, call: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise DTypeError(f"{call}: the path must be a str or a Path, not {type(path).__name__}")
    return os.fsdecode(path)


@contextmanager
def on_disk(source: Any, call: str) -> Iterator[tuple[str, str | None]]:
    """The path as it is, or that of a temporary copy of the rest of an open file, with what to call the copy."""
    if not hasattr(source, "read"):
        yield as_path(source, call), None
        return
    if isinstance(source, io.TextIOBase):
        raise DTypeError(f"{call}: the file must be open in binary mode")
    # These load slowly, and `import pelton` imports this module.
    import shutil
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="pelton-") as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        name = f"the {type(source).__name__}"
        if not copy.tell():
            raise InvalidValueError(f"{call}: {name} is empty, or at its end; after writing it, call seek(0)")
        yield copy.name, name


@contextmanager
def reading(path: str, operation: str, name: str | None = None) -> Iterator[BinaryIO]:
    """Opens a seekable file. The block's errors about its contents are raised again with the path, or with `name`."""
    try:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise InvalidValueError("it is a pipe or a device; copy it to a file first")
        with open(path, "rb") as file:
            before = _stamp(file)
            yield file
            if _stamp(file) != before:
                raise InvalidValueError("it was written to while it was being read; load it when it is complete")
    except (InvalidValueError, OutOfMemoryError, UnsupportedError) as error:
        raise type(error)(f"{operation}: cannot read {name or repr(path)}: {error}") from None


def _stamp(file: BinaryIO) -> tuple[int, int]:
    about = os.fstat(file.fileno())
    return about.st_size, about.st_mtime_ns


@contextmanager
def saving(path: str, suffix: str = "") -> Iterator[BinaryIO]:
    """`replacing` for a model. It raises any unseen asynchronous error, which may have cut training short."""
    with replacing(path, suffix) as file:
        yield file
        # Writing the weights has waited for the steps that made them, so their errors are known by now.
        _core.raise_unseen()


@contextmanager
def replacing(path: str, suffix: str = "") -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends, and is removed if the block raises.

    As with `open`, a link is followed, a file keeps its permissions, and a new one gets those of the umask. With a
    `suffix`, the file is left beside the old one, under its name with that added, for the caller to rename.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if not os.path.basename(path) or (old is not None and not stat.S_ISREG(old.st_mode)):
        # A pipe or a device is written to, not replaced. For a folder, `open` has the right error.
        with open(path, "wb") as stream:
            yield stream
        return
    if old is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    target = os.path.realpath(path) + suffix
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".pelton-{os.urandom(8).hex()}.tmp")
    mode = 0o666 if old is None else stat.S_IMODE(old.st_mode)
    try:
        unnamed = _open_unnamed(folder, mode)
        with unnamed or open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            present_name = f"{_DESCRIPTORS}/{file.fileno()}" if unnamed else temporary
            if old is not None:
                _copy_access(old, present_name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _name(file, temporary)
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno is not None and error.filename in (None, temporary):
            error.filename = path
        raise
    _sync_folder(folder)


def _open_unnamed(folder: str, mode: int) -> BinaryIO | None:
    """A file without a name, so that a killed process leaves nothing behind. None where the system has no O_TMPFILE."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), "r+b")
    return None


def _name(file: BinaryIO, path: str) -> None:
    source = f"{_DESCRIPTORS}/{file.fileno()}"
    try:
        # Given any `src_dir_fd`, Python calls `linkat`, which follows the link in /proc, instead of `link`.
        os.link(source, path, src_dir_fd=file.fileno())
    except OSError:
        # Some sandboxes forbid hard links, so the file is copied. shutil is imported here because it loads slowly.
        import shutil

        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as copy:
            _copy_access(os.fstat(file.fileno()), path)
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _copy_access(old: os.stat_result, path: str) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    if hasattr(os, "chown"):
        for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, user, group)
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    """Makes the new name survive a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
