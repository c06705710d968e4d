"""Registries: one row for each item whose work happens outside the database."""
