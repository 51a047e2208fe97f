"""Finding plugins without loading them: on PELTON_PLUGIN_PATH, and through the `pelton.providers` entry point."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pelton.errors import DTypeError

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# What follows a hyphen tells builds apart, as in libpelton_cuda-12.so.
_FILE = re.compile(rf"(?:lib)?(?:pelton_)?({NAME.pattern})(?:[-.].*)?\.(?:so|dylib|dll)(?:\.[0-9.]+)?")


class Source(NamedTuple):
    """Where some builds of a plugin are. Asking for them may import a package, or fail."""

    name: str
    label: str
    paths: Callable[[], list[str]]


def include_folder() -> str:
    """The folder of `pelton_plugin.h`, for a C compiler's `-I`."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def as_paths(paths: Any) -> list[str]:
    """One path or several. They stay right if the working folder changes."""
    many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    try:
        return [os.path.abspath(os.fsdecode(path)) for path in (paths if many else [paths])]
    except TypeError:
        raise DTypeError(f"a plugin's library is a path or a list of paths, not {paths!r}") from None


def discover(problems: dict[str, str]) -> list[Source]:
    """What cannot even be tied to a name goes into `problems`."""
    return [*_on_path(problems), *_installed(problems)]


def _on_path(problems: dict[str, str]) -> Iterator[Source]:
    for entry in filter(None, os.environ.get("PELTON_PLUGIN_PATH", "").split(os.pathsep)):
        try:
            # A folder may hold the plugins' dependencies too.
            files = [os.path.join(entry, file) for file in sorted(os.listdir(entry)) if _is_ours(file)]
        except OSError as error:
            files = [entry]
            if not _FILE.fullmatch(os.path.basename(entry)):
                is_file = isinstance(error, NotADirectoryError)
                reason = "its name is not like libpelton_NAME.so" if is_file else error.strerror
                problems[entry] = f"PELTON_PLUGIN_PATH has {entry}: {reason}"
        for file in files:
            if match := _FILE.fullmatch(os.path.basename(file)):
                yield Source(match[1], file, partial(as_paths, os.path.abspath(file)))


def _is_ours(file: str) -> bool:
    return file.startswith(("libpelton_", "pelton_"))


def _installed(problems: dict[str, str]) -> Iterator[Source]:
    from importlib.metadata import EntryPoint, entry_points

    def paths(entry: EntryPoint) -> list[str]:
        found = entry.load()
        return as_paths(found() if callable(found) else found)

    try:
        entries = entry_points(group="pelton.providers")
    except Exception as error:
        problems["pelton.providers"] = f"the installed packages' entry points cannot be read: {error!r}"
        return
    for entry in entries:
        if NAME.fullmatch(entry.name):
            yield Source(entry.name, f"the entry point {entry.value}", partial(paths, entry))
        else:
            problems[entry.name] = f"the entry point {entry.value} has a name that no provider can have"
