"""Reconcilers: tables that are kept equal to a query."""
