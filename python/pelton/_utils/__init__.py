"""Small general utilities, which import nothing of Pelton but the extension and the error classes."""
