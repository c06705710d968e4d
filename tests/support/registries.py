"""A registry whose functions a test can watch and hold up, and runners for it in the test's own process."""

import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import bgops
from bgops import config
from bgops.planning.imported import Imported
from bgops.runner.modes import Loop
from bgops.runner.process import Runner
from tests.support.database import Database
from tests.support.waiting import wait_until


class Watched:
    """A sync or verify function. `answer` decides what it returns, once any hold on the key is released."""

    def __init__(self, answer: Callable[[Any], object]) -> None:
        self.answer = answer
        self.calls: list[Any] = []
        self.running: list[Any] = []
        self.most_at_once = 0
        self.overlapped: list[Any] = []
        self._holds: dict[Any, threading.Event] = {}
        self._lock = threading.Lock()

    def __call__(self, key: Any) -> Any:
        with self._lock:
            self.overlapped += [key] if key in self.running else []
            self.calls.append(key)
            self.running.append(key)
            self.most_at_once = max(self.most_at_once, len(self.running))
        try:
            if hold := self._holds.get(key):
                hold.wait(60)
            return self.answer(key)
        finally:
            with self._lock:
                self.running.remove(key)

    @property
    def counts(self) -> dict[Any, int]:
        return dict(Counter(self.calls))

    def hold(self, *keys: Any) -> None:
        self._holds |= {key: threading.Event() for key in keys}

    def release(self) -> None:
        for hold in self._holds.values():
            hold.set()

    def wait_for(self, key: Any, times: int = 1) -> None:
        wait_until(lambda: self.calls.count(key) >= times, f"call {times} for {key!r}")


class Files:
    """A registry with the table `items`."""

    def __init__(self, db: Database, *, verifies: bool = False, table: str = "items", **options: Any) -> None:
        self.db, self.table = db, table
        self.registry = bgops.Registry(table, **options)
        self.sync, self.verify = Watched(lambda _: None), Watched(lambda _: True)
        self.registry.sync(self.sync)
        if verifies:
            self.registry.verify(self.verify)
        self.connection = db.connect()
        self.registry.create(self.connection)

    def mark(self, keys: Any) -> None:
        self.registry.mark(self.connection, keys)

    def remove(self, keys: Any) -> None:
        self.registry.remove(self.connection, keys)

    def column(self, expression: str) -> dict[Any, Any]:
        return dict(self.connection.execute(f"SELECT id, {expression} FROM {self.table}").fetchall())

    def wait_until(self, condition: str) -> None:
        wait_until(lambda: self.connection.execute(f"SELECT {condition}").fetchone()[0], condition)

    def wait_until_done(self) -> None:
        self.wait_until(
            f"NOT EXISTS (SELECT FROM {self.table} WHERE state <> 2 OR lease_id IS NOT NULL) "
            "AND NOT EXISTS (SELECT FROM bgops.marks)"
        )

    def schedule(self, code: int = 0) -> str:
        result = schedule(self.db, self.registry)
        assert result.returncode == code, result.stderr
        return result.stderr

    @contextmanager
    def running(self, db: Database | None = None) -> Iterator[Runner]:
        """What `bgops schedule --loop` runs, on a thread."""
        database = config.Database(url=(db or self.db).url)
        runner, errors = Runner([Loop(database, Imported.of([self.registry]))]), {}
        thread = threading.Thread(target=lambda: errors.update(runner.run()), daemon=True)
        thread.start()
        try:
            yield runner
        finally:
            self.sync.release()
            self.verify.release()
            runner.stop()
            thread.join(30)
        assert (thread.is_alive(), errors) == (False, {})


def schedule(db: Database, *registries: bgops.Registry) -> subprocess.CompletedProcess[str]:
    """`bgops schedule`, importing a module that has these."""
    module = ModuleType("app")
    vars(module).update({f"registry_{number}": each for number, each in enumerate(registries)})
    sys.modules["app"] = module
    try:
        return db.cli("schedule", "--import", "app", "--for", "45s")
    finally:
        del sys.modules["app"]
