"""Decides whether the next batch may run, and how large it may be."""
