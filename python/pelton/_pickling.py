"""Pickling what wraps a function."""

import sys


def global_name(wrapper: object) -> str | None:
    """For `__reduce__`: the name of a decorator's result, which has taken the place of the function."""
    name = vars(wrapper).get("__qualname__", "")
    found: object = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
