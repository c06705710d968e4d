"""The only code that touches bgops's own tables."""
