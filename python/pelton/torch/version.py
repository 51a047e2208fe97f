"""The libraries that this was built with: none of PyTorch's."""

cuda: str | None = None
hip: str | None = None
