"""Adapters over connections that belong to the caller: psycopg and SQLAlchemy."""
