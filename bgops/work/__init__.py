"""What a batch does to its range."""
