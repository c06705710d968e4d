"""Runs bgops on a Celery fleet. Capacity and exactly-once come from the database, never from the queue."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from bgops import config as configs
from bgops.planning import imported
from bgops.runner import celery_tasks

__all__ = ["register"]

# A task that has waited this long has been sent again by now, so a backlog of old tasks is dropped.
_STALE_AFTER = 6 * celery_tasks.PICK_EVERY


def register(
    app: Any, *, config: str | None = None, url: str | None = None, imports: Sequence[str] = ()
) -> None:
    """Adds the tasks `bgops.schedule` and `bgops.orchestrate` to a Celery app, and a beat entry for the first.

    `config`, `url` and `imports` mean what the command's `--config`, `--url` and `--import` mean.
    """

    @cache
    def load() -> tuple[dict[str, configs.Database], imported.Imported]:
        """Loads lazily: only workers need the result, and an imported module may itself import the app."""
        loaded = configs.load(config)
        modules = [*loaded.imports, *([imports] if isinstance(imports, str) else imports)]
        return {database.name: database for database in loaded.select(url=url)}, imported.load(modules)

    def send(database: str, operation: int) -> None:
        app.send_task("bgops.orchestrate", (database, operation), expires=_STALE_AFTER, ignore_result=True)

    def schedule() -> None:
        databases, code = load()
        celery_tasks.pick(list(databases.values()), code, send)

    def orchestrate(database: str, operation: int) -> None:
        databases, code = load()
        if celery_tasks.work_slice(databases[database], code, int(operation)):
            # Refill the freed slot now instead of at the next beat. Sending only one task keeps the queue
            # short.
            celery_tasks.pick([databases[database]], code, send, most=1)

    for task in (schedule, orchestrate):
        app.task(task, name=f"bgops.{task.__name__}", ignore_result=True, shared=False, lazy=False)
    _keep_beat_entry(app)


def _keep_beat_entry(app: Any) -> None:
    """Adds the entry now, and again whenever the app's schedule may have been replaced."""
    from celery.signals import beat_init  # type: ignore[import-untyped]

    def entry() -> dict[str, Any]:
        options = {"expires": _STALE_AFTER}
        return {"task": "bgops.schedule", "schedule": celery_tasks.PICK_EVERY, "options": options}

    def add_to_config(**_: object) -> None:
        # An assignment to `beat_schedule` would be hidden by the same setting under a config namespace.
        app.conf.beat_schedule.setdefault("bgops", entry())

    def add_to_beat(sender: Any, **_: object) -> None:
        # Celery sends no signal when the app assigns a new `beat_schedule`, so look again as beat starts.
        if sender.app is app and "bgops" not in app.conf.beat_schedule:
            sender.scheduler.update_from_dict({"bgops": entry()})

    add_to_config()
    app.on_after_configure.connect(add_to_config, weak=False)
    beat_init.connect(add_to_beat, weak=False)
