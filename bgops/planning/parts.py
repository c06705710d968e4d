"""Divides a request into its parts: one for each statement and, with `--schemas`, for each schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import InvalidStatement, Refused
from bgops.options import Options
from bgops.planning import schemas
from bgops.planning.requests import Request, Script, Statement, Subject
from bgops.statement import scripts
from bgops.store import steps
from bgops.text import some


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
    return [
        replace(part, schema=schema)
        for schema in schemas.matching(session, options.schemas)
        for part in parts
    ]


def _statements(request: Request | Script) -> Iterator[Part]:
    if isinstance(request, Script):
        for name, text in request.texts.items():
            try:
                found = scripts.split(scripts.up_half(text))
            except InvalidStatement as error:
                raise InvalidStatement(f"{name}: {error}") from None
            if not found:
                raise InvalidStatement(f"{name} has no statement; leave it out")
            yield from _in_script(found, f" of {name}")
    elif isinstance(request, Statement):
        text = scripts.up_half(request.text)
        found = scripts.split(text)
        yield from _in_script(found, "") if len(found) > 1 else [Part(replace(request, text=text))]
    else:
        yield Part(request)


def _in_script(statements: Sequence[tuple[int, str]], of_file: str) -> Iterator[Part]:
    for line, text in statements:
        yield Part(Statement(text, is_in_script=True), f"the statement at line {line}{of_file}")


def left_out(session: Session, parts: Sequence[Part], operation: int) -> list[str]:
    """Warns a repeat of the schemas that have come to match since the operation was queued."""
    if parts[0].schema is None or not (covered := set(steps.schemas(session, operation))):
        return []
    late = list(dict.fromkeys(str(part.schema) for part in parts if part.schema not in covered))
    if not late:
        return []
    warning = (
        f"operation {operation} does not cover {some(late)}, which did not exist when it was queued; queue the work "
        "again with a --schemas that matches only what is left out"
    )
    return [warning]


def subject(session: Session, parts: Sequence[Part], shared: Mapping[str, str], options: Options) -> Subject:
    """What a repeat is recognised by. It must not depend on which schemas match, as that changes."""
    found = []
    for part in parts:
        if part.schema == parts[0].schema:
            with part.entered(session, shared):
                found.append(part.request.locate(session, options, part.schema))
    first = found[0]
    if len(found) == 1 and options.schemas is None:
        return first
    each = [[one.fingerprint, options.schemas or one.table.schema, one.table.name] for one in found]
    table = replace(first.table, schema=options.schemas or first.table.schema)
    return replace(first, table=table, fingerprint=json.dumps([options.schemas, each]))
