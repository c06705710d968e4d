"""Choosing a key, and walking it in ranges."""
