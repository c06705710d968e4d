"""What a dry run is given to try a step with, and what it finds out."""
