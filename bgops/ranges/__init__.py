"""The method `range`: the cursor is a key, and each range of keys is added to the statement."""
