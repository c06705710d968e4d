"""What is known of a statement before it becomes a step, and the checks that every method needs."""
