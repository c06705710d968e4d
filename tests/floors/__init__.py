"""The built wheel with the oldest dependencies that it allows. `make floors` runs this."""
