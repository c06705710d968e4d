"""Compiles a DELETE with `--cascade` or `--follow`."""
