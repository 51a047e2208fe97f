"""Providers: the CPU, and the plugins that add devices. A plugin is loaded when it is first used."""

from pelton.providers._discovery import include_folder
from pelton.providers._fallback import Fallback, fallback
from pelton.providers._provider import Provider
from pelton.providers._registry import available, clear_cache, get, load_errors, register, unload

__all__ = [
    "Fallback",
    "Provider",
    "available",
    "clear_cache",
    "fallback",
    "get",
    "include_folder",
    "load_errors",
    "register",
    "unload",
]
