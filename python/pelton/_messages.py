"""How error messages name the type of an argument."""


def type_name(value: object) -> str:
    """The name of the value's class, with its library's if it has one, since PyTorch has a `Tensor` too."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    return kind.__name__ if library in ("builtins", "__main__", "pelton") else f"{library}.{kind.__name__}"


def not_a_tensor(value: object) -> str:
    """`type_name` for a value that should have been a tensor, with the remedy if it is another library's array."""
    is_array = hasattr(type(value), "__dlpack__") or hasattr(type(value), "__array__")
    return f"{type_name(value)} (convert it with pelton.asarray)" if is_array else type_name(value)
