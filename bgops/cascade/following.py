"""Reads the links that `--follow` names."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bgops.analysis.dependencies import Recorder
from bgops.cascade.graph import BLOCK, DELETE, SET_NULL
from bgops.db.catalog import Table
from bgops.db.quoting import identifier, name_parts
from bgops.db.session import Row, Session
from bgops.errors import InvalidOption, InvalidStatement
from bgops.statement import recheck, shape, spans
from bgops.statement.facts import gather

ALL = "all"

# What an application's models do to a child, which the catalog does not say. Only `bgops.django` gives these. A row
# that RESTRICTs does not block if it is itself deleted, while one that PROTECTs always does.
MODEL_ACTIONS = {"CASCADE": DELETE, "SET_NULL": SET_NULL, "RESTRICT": BLOCK, "PROTECT": BLOCK}
_MODEL_LINK = re.compile(rf"(?s)(.*) \(on_delete ({'|'.join(MODEL_ACTIONS)})\)")
_ENDS = re.compile(r'(?si)((?:"[^"]*"|[^="])*)=((?:"[^"]*"|[^"])*?)(?:\s+(WHERE\b.*))?')


def model_link(child_column: str, parent_column: str, on_delete: str) -> str:
    """The text that `read` takes for a link with its own action, whether or not it has a foreign key."""
    return f"{child_column}={parent_column} (on_delete {on_delete})"


@dataclass(frozen=True)
class ColumnLink:
    """A link that is given by its columns. Only a model's link can stand for a foreign key."""

    text: str
    child: Table
    column: str
    parent: Table
    referenced: str
    on_delete: str | None = None  # one of MODEL_ACTIONS
    condition: str = "true"  # about the child, which it calls `c`
    condition_columns: Sequence[str] = ()

    @property
    def action(self) -> str:
        return MODEL_ACTIONS[self.on_delete] if self.on_delete else DELETE

    def stands_for(self, key: Row, child: Table) -> bool:
        ends = (child, key["columns"], key["parent"], key["referenced"])
        return bool(self.on_delete) and ends == (
            self.child,
            [self.column],
            self.parent.oid,
            [self.referenced],
        )


@dataclass(frozen=True)
class Following:
    takes_all: bool
    keys: dict[tuple[str, str], str]  # for a foreign key's table and name, the text that named it
    by_columns: list[ColumnLink]

    def text_for(self, key: Row) -> str | None:
        has_no_action = key["on_delete"] in "ar"
        return self.keys.get((key["child"], key["name"]), ALL if self.takes_all and has_no_action else None)


def read(session: Session, recorder: Recorder, texts: Sequence[str], schema: str) -> Following:
    """Where several foreign keys have a name, one in `schema` is preferred."""
    keys, by_columns = {}, []
    for text in texts:
        of_model = _MODEL_LINK.fullmatch(text)
        ends = _ENDS.fullmatch(of_model[1] if of_model else text)
        if ends:
            link = ColumnLink(text, *_column(recorder, ends[1].strip()), *_column(recorder, ends[2].strip()))
            by_columns.append(
                replace(link, on_delete=of_model[2])
                if of_model
                else _with_condition(session, recorder, link, ends[3])
            )
        elif text != ALL:
            key = _foreign_key(session, recorder, text, schema)
            if not key["is_unenforced"]:
                keys[key["child"], key["name"]] = text
            elif len(key["ends"]) == 2:
                by_columns.append(
                    ColumnLink(text, *_column(recorder, key["ends"][0]), *_column(recorder, key["ends"][1]))
                )
            else:
                raise InvalidOption(
                    f"--follow names {text}, which is NOT ENFORCED and has several columns; delete the rows of "
                    f"{key['child']} with a statement of their own"
                )
    return Following(ALL in texts, keys, by_columns)


def _with_condition(session: Session, recorder: Recorder, link: ColumnLink, where: str | None) -> ColumnLink:
    child, sibling = link.child, re.sub("_id$", "_type", link.column)
    if where is None:
        if sibling != link.column and sibling in child.columns:
            example = shlex.quote(f"{link.text} WHERE {sibling} = 'TYPE'")
            raise InvalidOption(
                f"--follow {link.text} would also delete rows of {child.label} that belong to other tables, as it has "
                f"a column {sibling}; say which type you mean, as in --follow {example}, or add WHERE true"
            )
        return link
    found = shape.read(
        f"DELETE FROM {child.sql_name} WHERE {recheck.condition(where, 'the WHERE of --follow')}"
    )
    facts = gather(session, found, found.root.relation)
    references = [each for term in found.filter for each in term.find("ColumnRef")]
    columns = [each.words("fields")[-1] for each in references]
    if (
        any(found.root.find("SubLink"))
        or facts.calls(found.root, "volatile")
        or not set(columns) <= set(child.columns)
    ):
        raise InvalidOption(
            f"the WHERE of --follow {link.text} may read only columns of {child.label}, with no subquery and no "
            "volatile function; correct it, or delete those rows with a statement of their own"
        )
    edits = [
        (spans.of_column(found.source, each), f"c.{identifier(name)}")
        for each, name in zip(references, columns, strict=True)
    ]
    for name in columns:
        recorder.name_column(child, name)
    terms = (
        found.source.edited([each for each in edits if start <= each[0][0] < stop], start, stop)
        for start, stop in found.terms.values()
    )
    return replace(
        link, condition=" AND ".join(f"({term})" for term in terms), condition_columns=sorted(set(columns))
    )


def _column(recorder: Recorder, text: str) -> tuple[Table, str]:
    *names, column = name_parts(text, "each side of --follow child.column=parent.column", (2, 3))
    table = _table(recorder, text, names)
    if column not in table.columns:
        raise InvalidOption(f"--follow names {text}, but {table.label} has only {', '.join(table.columns)}")
    recorder.name_column(table, column)
    return table, column


def _table(recorder: Recorder, text: str, names: Sequence[str]) -> Table:
    try:
        return recorder.find(identifier(*names))
    except InvalidStatement as error:
        raise InvalidOption(f"--follow names {text}, but {error}") from None


def _foreign_key(session: Session, recorder: Recorder, text: str, schema: str) -> Row:
    *names, last = name_parts(text, "--follow", (1, 2, 3))
    if names:
        table = _table(recorder, text, names).oid
        found = session.rows("cascade.foreign_keys_named", name=None, schema=None, table=table, column=last)
    else:
        searches = (
            session.rows("cascade.foreign_keys_named", name=name, schema=where, table=0, column=None)
            for name in (last, text)
            for where in (schema, None)
        )
        found = next(filter(None, searches), [])
    if not found:
        raise InvalidOption(
            f"--follow names {text}, which is no foreign key and no column of one; bgops plan --cascade lists the "
            "keys, and a link with no key is written as child.column=parent.column"
        )
    if len(found) > 1:
        spellings = " or ".join(f"{row['child']}.{row['name']}" for row in found[:5])
        raise InvalidOption(
            f"--follow {text} is ambiguous, as it could mean several foreign keys; write {spellings}"
        )
    return found[0]
