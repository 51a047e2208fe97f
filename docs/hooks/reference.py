"""An MkDocs hook that writes the reference, a page for each public module, from the installed package's docstrings.

It imports the package and does not read its source, since `Tensor` gets its methods from Rust and from several classes.
`pelton.torch` has no page, since PyTorch's reference is its own.
A public name without a docstring is a warning, which fails a strict build.
"""

import enum
import importlib
import inspect
import logging
import pkgutil
import re
import textwrap
from functools import cache, cached_property

from mkdocs.structure.files import File

import pelton

LINE_LENGTH = 80
# How a function and a member of an enum print, around their names.
OPAQUE_DEFAULT = re.compile(r"<function (\S+) at \w+>|<(\w+\.\w+): \w+>")

log = logging.getLogger("mkdocs.hooks.reference")


def on_config(config):
    config.nav.append({"Reference": [{module.__name__: page_of(module)} for module in public_modules()]})


def on_files(files, config):
    for module in public_modules():
        files.append(File.generated(config, page_of(module), content="\n\n".join(describe_module(module))))


def page_of(module):
    return f"reference/{module.__name__}.md"


@cache
def public_modules(package=pelton):
    names = [found.name for found in pkgutil.iter_modules(getattr(package, "__path__", []))]
    children = [
        importlib.import_module(f"{package.__name__}.{name}") for name in names if name[0] != "_" and name != "torch"
    ]
    return [package, *(module for child in children if hasattr(child, "__all__") for module in public_modules(child))]


def describe_module(module):
    yield f"# {module.__name__}"
    yield docstring(module.__name__, module)
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    if constants := [name for name, value in members.items() if not (callable(value) or inspect.ismodule(value))]:
        yield f"Constants: {listed(constants)}."
    for name, value in members.items():
        if callable(value):
            path = f"{module.__name__}.{name}"
            yield from heading("##", path, parameters(value))
            yield docstring(path, value)
            if inspect.isclass(value):
                yield from describe_class(path, value)


def describe_class(path, cls):
    bases = [*public_bases(cls)]
    if bases:
        yield f"Derives from {listed(base.__name__ for base in bases)}."
    if issubclass(cls, enum.Enum):
        yield f"Members: {listed(cls.__members__)}."
        return
    for name in sorted(filter(lambda name: is_public_member(cls, name), dir(cls)), key=str.lower):
        member, own = getattr(cls, name), member_parameters(cls, name)
        base = next((base for base in bases if hasattr(base, name)), None)
        is_news = base is None or member.__doc__ not in (None, getattr(base, name).__doc__)
        # A layer's `forward` has parameters of its own, and its class says what it does.
        if is_news or own != member_parameters(base, name):
            yield from heading("###", f"{path}.{name}", own)
        if is_news:
            yield docstring(f"{path}.{name}", member)


def public_bases(cls):
    """The nearest ones. What a private base has is shown as the class's own."""
    for base in cls.__bases__:
        is_ours = base.__module__.partition(".")[0] == "pelton"
        if is_ours and not any(base.__name__ in module.__all__ for module in public_modules()):
            yield from public_bases(base)
        elif base is not object:
            yield base


def is_public_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    is_property = inspect.isgetsetdescriptor(member) or isinstance(member, property | cached_property)
    return not name.startswith("_") and (is_property or (inspect.isroutine(member) and hasattr(cls, name)))


def heading(level, path, parameters):
    name = path.rpartition(".")[2]
    yield f"{level} `{name}` {{#{path}}}"
    if parameters is not None:
        call = name + OPAQUE_DEFAULT.sub(r"\1\2", str(inspect.Signature(parameters)))
        yield "\n".join(["```python", *textwrap.wrap(call, LINE_LENGTH, subsequent_indent="    "), "```"])


def docstring(path, value):
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass and a named tuple make up a docstring of their fields.
    if not text or text.startswith(f"{path.rpartition('.')[2]}("):
        log.warning("%s has no docstring", path)
    return text


def parameters(value):
    """Without annotations, whose private aliases say little to a reader. None for what a user does not call."""
    if isinstance(value, enum.EnumType):
        return None
    try:
        return [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    except (TypeError, ValueError):
        return None


def member_parameters(cls, name):
    found, member = parameters(getattr(cls, name)), inspect.getattr_static(cls, name)
    return found if found is None or isinstance(member, staticmethod | classmethod) else found[1:]


def listed(names):
    return ", ".join(f"`{name}`" for name in names)
