"""A DELETE with `--cascade`. Read it in this order: `compiling`, `reading`, `listing`, `step`, `batch`."""
