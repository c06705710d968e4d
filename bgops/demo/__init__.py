"""`bgops demo`: the real commands, typed as a user would type them, against a throwaway server."""
