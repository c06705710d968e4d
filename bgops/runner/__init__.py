"""A process that works operations: it picks them, holds their slots, and does the upkeep."""
