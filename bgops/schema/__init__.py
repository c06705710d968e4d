"""Installs and upgrades the bgops schema, and checks its version."""
