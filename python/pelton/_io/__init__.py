"""Reading and writing users' files: atomic replacement, the safetensors format, and `save` and `load`."""
