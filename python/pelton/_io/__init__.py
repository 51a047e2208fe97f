"""Reading and writing users' files: atomic replacement, and `save` and `load`."""
