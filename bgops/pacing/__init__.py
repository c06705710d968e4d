"""May the next batch run, and how large may it be? Pure decisions over small probes."""
