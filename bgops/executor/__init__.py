"""Runs the batches of an operation that has a slot, and decides its status."""
