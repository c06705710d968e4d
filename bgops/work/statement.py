"""Work that is one SQL statement."""

from collections.abc import Mapping, Sequence
from typing import Any

from bgops.keys.walk import Step
from bgops.work.protocol import Timed, Work


class StatementWork(Work):
    def __init__(self, definition: Mapping[str, Any]) -> None:
        self._head, self._tail = definition["batch"]
        self._returns_count = definition["returns_count"]

    def sql(self, condition: str) -> str:
        return f"{self._head}({condition}){self._tail}"

    def run(self, transaction: Timed, step: Step, conditions: Sequence[str]) -> int:
        results = (transaction.run(self.sql(condition)) for condition in conditions)
        return sum(result.rows[0]["n0"] if self._returns_count else result.count for result in results)
