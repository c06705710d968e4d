"""What every kind of step shares: the protocol, the key walk, and the capture of changed rows."""
