"""Divides a request into its parts: one for each statement and, with `--schemas`, for each schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Table
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.ddl import changes
from bgops.ddl.changes import Change, Written
from bgops.errors import InvalidStatement, Refused
from bgops.options import Options
from bgops.planning import schemas
from bgops.planning.requests import Request, Script, Statement, Subject
from bgops.statement import scripts
from bgops.store import steps
from bgops.text import some

NO_TABLE = Table(0, "", "", "", "r", temporary=False, columns=())


@dataclass(frozen=True)
class File:
    """A script that has more than statements to batch. It is one part, which is planned as a whole."""

    changes: Sequence[Change]

    def locate(self, session: Session, options: Options, schema: str | None) -> Subject:
        """It goes by its text and its schema, because it may make or rename its own tables."""
        home = next(iter(session.value("ddl.search_path")), "")

        def compile_it(_: bool) -> Compiled:
            raise AssertionError("bgops.planning.files plans it")

        return Subject(replace(NO_TABLE, schema=home), self.changes[-1].id, compile_it)


@dataclass(frozen=True)
class Part:
    request: Request
    place: str | None = None  # how a message names it, if the request has several statements
    schema: str | None = None
    line: int | None = None
    changes: Sequence[str] = ()  # the ids of those that it carries out
    own_settings: Mapping[str, str] = field(default_factory=dict)  # what its script has SET

    def settings(self, shared: Mapping[str, str]) -> dict[str, str]:
        """Those that it has beyond the operation's."""
        if self.schema is None:
            return dict(self.own_settings)
        path = ", ".join(filter(None, [identifier(self.schema), shared["search_path"]]))
        return {"search_path": path, **self.own_settings}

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
    parts = _statements(request)
    if options.schemas is None:
        return parts
    return [
        replace(part, schema=schema)
        for schema in schemas.matching(session, options.schemas)
        for part in parts
    ]


def _statements(request: Request | Script) -> list[Part]:
    if not isinstance(request, Script | Statement):
        return [Part(request)]
    written = list(_written(request))
    if not written:
        return [Part(Statement(""))]
    found = changes.read(written)
    if not found:
        raise InvalidStatement(
            "the script changes nothing; give it a statement besides BEGIN, COMMIT and SET"
        )
    if not all(changes.is_write(each) and not each.settings for each in found):
        return [Part(File(found), changes=[each.id for each in found])]
    if len(written) == 1 and isinstance(request, Statement):
        return [
            Part(
                replace(request, text=scripts.up_half(request.text)),
                line=written[0].line,
                changes=[found[0].id],
            )
        ]
    return [
        Part(
            Statement(each.text, is_in_script=True),
            each.written.place,
            line=each.written.line,
            changes=[each.id],
        )
        for each in found
    ]


def _written(request: Script | Statement) -> Iterator[Written]:
    texts = request.texts if isinstance(request, Script) else {"": request.text}
    for name, text in texts.items():
        try:
            found = scripts.split(scripts.up_half(text))
        except InvalidStatement as error:
            raise InvalidStatement(f"{name}: {error}" if name else str(error)) from None
        if name and not found:
            raise InvalidStatement(f"{name} has no statement; leave it out")
        for line, statement in found:
            yield Written(line, f"the statement at line {line}{f' of {name}' if name else ''}", statement)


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
