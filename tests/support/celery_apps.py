"""The ways in which a Celery app gets its config, and the schedule that its beat then starts with."""

import subprocess
from pathlib import Path

_PROGRAM = """
import celery, celery.beat, celery.signals
from bgops.celery import register

own = {{"own": {{"task": "own", "schedule": 60}}}}
plain, prefixed = {{"beat_schedule": own}}, {{"CELERY_BEAT_SCHEDULE": own}}
app = celery.Celery(broker="memory://")
{steps}

def report(sender, **_):
    print(*sorted(entry.task for entry in sender.scheduler.schedule.values() if "celery." not in entry.task))
    sender.stop()

celery.signals.beat_init.connect(report)
assert "bgops.orchestrate" in app.tasks
celery.beat.Service(app).start()
"""

SETUPS = {
    "namespace first": "app.config_from_object(prefixed, namespace='CELERY'); register(app)",
    "namespace later": "register(app); app.config_from_object(prefixed, namespace='CELERY')",
    "config later": "register(app); app.config_from_object(plain)",
    "schedule assigned later": "register(app); app.conf.beat_schedule = own",
}


def scheduled_tasks(python: Path | str, setup: str, folder: Path) -> list[str]:
    command = [python, "-c", _PROGRAM.format(steps=SETUPS[setup])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
