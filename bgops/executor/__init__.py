"""Works an operation that has a slot, and decides its status."""
