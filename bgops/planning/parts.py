"""Divides a request into its parts: one for each statement and, with `--schemas`, for each schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption, Refused
from bgops.options import Options
from bgops.planning.requests import Request, Script, Statement, Subject
from bgops.statement import scripts


@dataclass(frozen=True)
class Part:
    request: Request
    place: str | None = None  # how a message names it, if the request has several statements
    schema: str | None = None

    def settings(self, shared: Mapping[str, str]) -> dict[str, str]:
        """Those that it has beyond the operation's."""
        if self.schema is None:
            return {}
        return {"search_path": ", ".join(filter(None, [identifier(self.schema), shared["search_path"]]))}

    @contextmanager
    def entered(self, session: Session, shared: Mapping[str, str]) -> Iterator[None]:
        """Rolling back also releases the part's locks, of which a thousand schemas would take too many."""
        try:
            with session.rolled_back():
                session.run(set_local({**shared, **self.settings(shared)}))
                yield
        except Refused as error:
            where = ", ".join(filter(None, [self.place, self.schema and f"in the schema {self.schema}"]))
            raise (type(error)(f"{where}: {error}") if where else error) from None


def of(session: Session, request: Request | Script, options: Options) -> list[Part]:
    """With `--schemas`, each schema gets all the statements before the next one gets any."""
    parts = list(_statements(request))
    if options.schemas is None:
        return parts
    schemas = [name for name in session.value("catalog.schemas") if fnmatchcase(name, options.schemas)]
    if not schemas:
        raise InvalidOption(
            f"--schemas {options.schemas} matches no schema; write a pattern such as 'tenant_*', in quotes so that the "
            "shell leaves it alone"
        )
    return [replace(part, schema=schema) for schema in schemas for part in parts]


def _statements(request: Request | Script) -> Iterator[Part]:
    if isinstance(request, Script):
        files = [(f" of {name}", text) for name, text in request.texts.items()]
    elif isinstance(request, Statement) and len(scripts.split(request.text)) > 1:
        files = [("", request.text)]
    else:
        yield Part(request)
        return
    for name, script in files:
        for line, text in scripts.split(script):
            yield Part(Statement(text, is_in_script=True), f"the statement at line {line}{name}")


def subject(session: Session, parts: Sequence[Part], shared: Mapping[str, str], options: Options) -> Subject:
    """What a repeat is recognised by. It must not depend on which schemas match, as that changes."""
    found = []
    for part in parts:
        if part.schema == parts[0].schema:
            with part.entered(session, shared):
                found.append(part.request.locate(session, options))
    first = found[0]
    if len(found) == 1 and options.schemas is None:
        return first
    each = [[one.fingerprint, options.schemas or one.table.schema, one.table.name] for one in found]
    table = replace(first.table, schema=options.schemas or first.table.schema)
    return replace(first, table=table, fingerprint=json.dumps([options.schemas, each]))
