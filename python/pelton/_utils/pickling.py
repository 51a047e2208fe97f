"""Pickling objects that wrap a function, such as the results of `jit` and `pmap`."""

import sys


def global_name(wrapper: object) -> str | None:
    """For `__reduce__`: the wrapper's qualified name if its module holds it under that name, as after decoration."""
    name = vars(wrapper).get("__qualname__", "")
    found: object = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
