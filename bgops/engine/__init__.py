"""Queues operations, picks them, and runs their batches."""
