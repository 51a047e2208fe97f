"""Compiled functions. The extension traces tensors; this package looks after the Python state around them."""
