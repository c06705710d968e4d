"""The batches of a DELETE with `--cascade`."""
