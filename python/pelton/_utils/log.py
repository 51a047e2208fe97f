"""Logs go to the logger "pelton" and its children."""

import sys


def info(topic: str, message: str, *arguments: object) -> None:
    # A program that has not imported `logging` has no handler, and is spared the import.
    if (logging := sys.modules.get("logging")) is not None:
        logging.getLogger(f"pelton.{topic}").info(message, *arguments, stacklevel=2)
