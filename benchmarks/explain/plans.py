"""Runs SQL under EXPLAIN (ANALYZE, BUFFERS), and reads the plan."""

import re
from dataclasses import dataclass

from bgops.db.session import Connection, Result, Session


@dataclass(frozen=True)
class Plan:
    text: str

    @property
    def buffers(self) -> int:
        """Those of the execution. The top node's line comes first, and includes its children's."""
        line = re.search(r"Buffers: (.*)", self.text.partition("\nPlanning")[0])
        return sum(map(int, re.findall(r"(?:hit|read)=(\d+)", line[1]))) if line else 0

    @property
    def times(self) -> str:
        return ", ".join(
            f"{float(ms):.1f} ms {step.lower()}" for step, ms in re.findall(r"(\w+) Time: (\S+)", self.text)
        )

    def show(self, title: str) -> None:
        print(f"\n== {title}\n{self.text}", flush=True)


def analyze(session: Session, sql: str) -> Plan:
    rows = session.run(f"EXPLAIN (ANALYZE, BUFFERS, COSTS false) {sql}").rows
    return Plan("\n".join(row["QUERY PLAN"] for row in rows))


class Recording(Session):
    """Keeps the plan of every query that the product sends through it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.plans: list[Plan] = []

    def run(self, text: str) -> Result:
        result = self._connection.run(text)
        self.plans.append(analyze(self._connection, text))
        return result
