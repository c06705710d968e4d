"""Compiles a request into a step that can be stored and run, or refuses it."""
