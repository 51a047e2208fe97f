"""Reading and writing users' files: atomic replacement, `save` and `load`, and the files of PyTorch."""
