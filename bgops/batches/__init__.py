"""Runs a step in batches over a cursor, for real or as a dry run."""
