"""Turns a request into an operation's steps, and compiles each step again when it starts."""
