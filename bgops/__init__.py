"""Runs a big UPDATE or DELETE on a live PostgreSQL database as small, paced, resumable batches."""

from bgops.errors import Error

__all__ = ["Error"]
