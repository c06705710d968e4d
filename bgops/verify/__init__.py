"""`bgops verify`: counts the rows that an operation should have left none of."""
