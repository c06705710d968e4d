"""Random faults against four runners and an application. `make torture` runs it; pytest does not."""
