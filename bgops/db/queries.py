"""Loads the named queries in `sql/`. Each begins with `-- name: NAME` and takes values as `%(name)s`."""

import re
from functools import cache
from pathlib import Path

from bgops.db.quoting import literal
from bgops.statuses import JobStatus, Status

# They are written as numbers, so the planner can match them to partial indexes.
_STATUSES: dict[str, object] = {each.name: each.value for each in (*Status, *JobStatus)}


def shipped(folder: str) -> Path:
    """A data folder: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


@cache
def _file(name: str) -> dict[str, str]:
    text = (shipped("sql") / f"{name}.sql").read_text(encoding="utf-8")
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = (re.sub(r"^\s*--.*\n", "", body, flags=re.MULTILINE) for body in parts[1::2])
    return {query: body.strip().removesuffix(";") for query, body in zip(parts[::2], bodies, strict=True)}


def query(path: str, /, **values: object) -> str:
    """The text of the query `file.name`, with its values filled in."""
    file, name = path.split(".")
    values = _STATUSES | values
    return re.sub(r"%\((\w+)\)s", lambda match: literal(values[match[1]]), _file(file)[name])
