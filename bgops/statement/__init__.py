"""The user's SQL: parsing it, refusing what batches would get wrong, and making room for a range."""
