"""The array namespace: the Python Array API standard, and NumPy for what that leaves open."""
