"""What tests and benchmarks take from the developer's shell, and what they must not."""

import os


def shortcuts_are_allowed() -> bool:
    """With BGOPS_TEST_FRESH=1, no server or connection is reused, and no command is forked."""
    return os.environ.get("BGOPS_TEST_FRESH") != "1"


def forget_real_databases() -> None:
    for name in list(os.environ):
        if name.startswith("PG") or name in {"DATABASE_URL", "BGOPS_DATABASE_URL"}:
            del os.environ[name]
