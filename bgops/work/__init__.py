"""Works decide what a batch does to its rows."""
