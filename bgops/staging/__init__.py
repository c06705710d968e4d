"""The methods `list` and `snapshot`: rows are staged once and numbered, and the cursor is a number."""
