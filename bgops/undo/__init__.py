"""`bgops undo`: puts back the rows that `--keep-undo` has saved."""
