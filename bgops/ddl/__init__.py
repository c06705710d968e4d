"""Migration files: statements that change the schema, run without keeping the application out."""
