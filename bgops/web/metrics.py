"""Prometheus's text format. A label's value is a word from a fixed list, or a name from config or code."""

import math
from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from bgops.api.status import recurring_entries, registries_and_reconcilers
from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import Error
from bgops.store import overview
from bgops.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Series = tuple[str, Mapping[str, str], float]

_HELP = {
    "up": "Whether the database could be read.",
    "paused": "Whether pause --all is in force.",
    "operations": "Operations by status. Those that have ended count until their partition is dropped.",
    "held_operations": "Held operations by reason.",
    "rows_examined_total": "Rows that operations have examined.",
    "rows_changed_total": "Rows that operations have changed.",
    "batches_total": "Batches that have committed.",
    "slots_used": "Slots in use.",
    "slots_capacity": "Slots that a pool allows.",
    "runners": "Live runners.",
    "runner_seen_age_seconds": "Time since a runner was last seen; +Inf if none ever was.",
    "oldest_due_age_seconds": "How long the longest-due operation has waited for a slot.",
    "progress_age_seconds": "The longest that a started operation has gone without a batch, windows aside.",
    "duty_cycle": "The share of the time for which active operations work; below 1 while they yield.",
    "recurring_refused": "Whether the entry's last tick was refused.",
    "registry_readable": "Whether the registry's table could be read.",
    "registry_items": "Items by sync state. Large counts are estimates.",
    "registry_verification_items": "Synced items by verification state. Large counts are estimates.",
    "marks": f"Marks that no runner has applied yet, counted up to {overview.MOST_MARKS}.",
    "oldest_mark_age_seconds": "How long the oldest of those marks has waited.",
    "reconciler_refreshes_total": "Refreshes that have committed.",
    "reconciler_rows_written_total": "Rows that refreshes have written.",
    "reconciler_drift_rows": "Rows that the latest finished sweep found to differ.",
}


def read(session: Session, database: Database) -> list[Series]:
    return [*_of_operations(session, database), *_of_targets(session)]


def _of_operations(session: Session, database: Database) -> Iterator[Series]:
    vitals, totals = overview.vitals(session), overview.totals(session)
    yield "paused", {}, vitals.paused_by is not None
    yield "runners", {}, vitals.runners
    yield (
        "runner_seen_age_seconds",
        {},
        math.inf if vitals.runner_seen_age is None else vitals.runner_seen_age,
    )
    yield "oldest_due_age_seconds", {}, totals["due_age"]
    yield "progress_age_seconds", {}, totals["progress_age"]
    yield "duty_cycle", {}, totals["duty_cycle"]
    for name in ("rows_examined", "rows_changed", "batches"):
        yield f"{name}_total", {}, totals[name]
    for status, count in overview.counts(session).items():
        yield "operations", {"status": status}, count
    for reason, count in overview.holds(session).items():
        yield "held_operations", {"reason": reason}, count
    for pool, slots in vitals.pools.items():
        yield "slots_used", {"pool": pool}, slots["used"]
        yield "slots_capacity", {"pool": pool}, slots["capacity"]
    for entry in recurring_entries(session, database, vitals):
        yield "recurring_refused", {"entry": entry["name"]}, entry["error"] is not None


def _of_targets(session: Session) -> Iterator[Series]:
    registries, reconcilers = registries_and_reconcilers(session)
    for row in (*registries, *reconcilers):
        target = {"target": row["target"]}
        yield "marks", target, row["marks"]
        yield "oldest_mark_age_seconds", target, row["mark_age"]
    for row in registries:
        labels, census = {"registry": row["name"]}, row["census"]
        yield "registry_readable", labels, census is not None
        if census:
            for state, count in census.state.items():
                yield "registry_items", labels | {"state": state}, count.items
            for state, count in census.verification_state.items():
                yield "registry_verification_items", labels | {"state": state}, count.items
    for row in reconcilers:
        labels = {"reconciler": row["name"]}
        yield "reconciler_refreshes_total", labels, row["refreshes"]
        yield "reconciler_rows_written_total", labels, row["rows_written"]
        if row["drift"] is not None:
            yield "reconciler_drift_rows", labels, row["drift"]


def text(answers: Mapping[str, list[Series] | Error]) -> str:
    families = {
        name: Metric(
            f"bgops_{name}".removesuffix("_total"), about, "counter" if name.endswith("_total") else "gauge"
        )
        for name, about in _HELP.items()
    }
    for database, answer in answers.items():
        series: list[Series] = [("up", {}, 0)] if isinstance(answer, Error) else [("up", {}, 1), *answer]
        for name, labels, value in series:
            texts = {label: printable(word) for label, word in {"database": database, **labels}.items()}
            families[name].add_sample(f"bgops_{name}", texts, round(value, 3))
    return generate_latest(_Collected([family for family in families.values() if family.samples])).decode()


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
