"""What the registry benchmark's runners import. The variable ITEMS holds its settings, as JSON."""

import atexit
import json
import os
import time
from pathlib import Path

import bgops

settings = json.loads(os.environ["ITEMS"])
items = bgops.Registry("items", capacity=settings["capacity"])
spans = []


@items.sync
def work(key: int) -> None:
    # Item 0 hangs until all the others have ended.
    if key == 0:
        while len(spans) < settings["hung_for"]:
            time.sleep(0.1)
        return
    began = time.monotonic()
    if "seconds" in settings:
        time.sleep(settings["seconds"])
    if settings.get("records", True):
        spans.append((key, began, time.monotonic()))


atexit.register(lambda: Path(f"spans-{os.getpid()}").write_text(json.dumps(spans)))
