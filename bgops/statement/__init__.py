"""Parses the user's SQL, refuses what would be wrong in batches, and inserts the key range."""
