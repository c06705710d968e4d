"""The commands that bgops adds to `manage.py`."""
