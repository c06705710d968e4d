"""Connections, and the SQL text that is sent over them."""
