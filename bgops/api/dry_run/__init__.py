"""`bgops run --dry-run`: a few real batches from across the table, each rolled back."""
