"""Adapters over connections that belong to the caller: psycopg, SQLAlchemy and Django."""
