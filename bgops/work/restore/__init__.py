"""The batches of `bgops undo`."""
