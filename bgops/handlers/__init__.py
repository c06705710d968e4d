"""Work that is a Python function."""
