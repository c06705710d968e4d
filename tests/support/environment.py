"""Keeps tests and benchmarks away from any real database that the developer's shell points to."""

import os


def forget_real_databases() -> None:
    for name in list(os.environ):
        if name.startswith("PG") or name in {"DATABASE_URL", "BGOPS_DATABASE_URL"}:
            del os.environ[name]
