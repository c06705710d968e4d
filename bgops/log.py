"""The runner's log: one line for each event. No event carries a row's values, keys included."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime

from bgops.text import one_line, redact

logger = logging.getLogger("bgops")


@dataclass(frozen=True)
class Log:
    database: str

    def event(self, event: str, level: int = logging.INFO, /, **fields: object) -> None:
        known = {name: redact(v) if isinstance(v, str) else v for name, v in fields.items() if v is not None}
        subject = f"{self.database}:{known['operation']}" if "operation" in known else self.database
        details = "".join(
            f" {name}={value}" for name, value in known.items() if name not in ("operation", "reason")
        )
        reason = f": {known['reason']}" if "reason" in known else ""
        message = one_line(f"{subject} {event}{details}{reason}")
        logger.log(
            level, "%s", message, extra={"fields": {"event": event, "database": self.database, **known}}
        )


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", {"event": record.getMessage()})
        return json.dumps({"time": time, "level": record.levelname.lower(), **fields})
