"""Thin commands. Each module has a `main(argv)` that raises `ValueError` for bad input."""
