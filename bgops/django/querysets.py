"""`update` and `delete`: the SQL of a QuerySet, queued instead of run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Unpack

import psycopg
from django.core.exceptions import EmptyResultSet, FieldDoesNotExist, FieldError, ValidationError
from django.db import Error, connections, router
from django.db.models import QuerySet, sql

from bgops.adapters import callers
from bgops.api.enqueue import EnqueueOptions, enqueue
from bgops.django import relations
from bgops.errors import InvalidOption, InvalidStatement
from bgops.store.reports import Operation

_NUMBER_TYPES: dict[type, str] = {Decimal: "numeric", float: "float8"}


def update(queryset: QuerySet, values: Mapping[str, Any], **options: Unpack[EnqueueOptions]) -> Operation:
    """Queues `queryset.update(**values)` in the caller's transaction."""
    connection = _connection(queryset, "update")
    if not isinstance(values, Mapping) or not values:
        raise InvalidOption('update() needs a dict of fields and their values, such as {"cents": 0}')
    with _as_refusal():
        query = queryset.query.chain(sql.UpdateQuery)
        query.add_update_values(dict(values))
        if query.related_updates:
            parent = next(iter(query.related_updates)).__name__
            raise InvalidStatement(
                f"{queryset.model.__name__} inherits a field from the table of {parent}; update that field through "
                f"{parent}.objects.filter(pk__in=queryset.values('pk'))"
            )
        if not query.values:
            raise InvalidStatement("the database generates all of these fields; name one that can be written")
        query.clear_ordering(force=True)
        query.clear_select_clause()
        column = connection.ops.quote_name(query.values[0][0].column)
        nothing = f"UPDATE {relations.table(connection, queryset.model)} SET {column} = {column} WHERE false"
        text = _text(query, connection) or nothing
    return enqueue(connection, text, **options)


def delete(queryset: QuerySet, *, signals: bool = True, **options: Unpack[EnqueueOptions]) -> Operation:
    """Queues `queryset.delete()` in the caller's transaction, following each relation's `on_delete`.

    No signal is ever sent, so a model with delete signals is refused unless `signals` is False.
    """
    connection = _connection(queryset, "delete")
    if queryset._fields is not None:
        raise InvalidStatement("delete() cannot follow values() or values_list(); leave that call out")
    links = relations.links(connection, queryset.model, needs_signals=signals is not False)
    with _as_refusal():
        rows = queryset.order_by()
        rows.query.select_for_update = rows.query.select_related = False
        if rows.query.where.contains_aggregate or rows.query.where.contains_over_clause:
            rows = QuerySet(rows.model, using=rows._db).filter(pk__in=rows.values("pk"))
        # A plain `false` would be refused, as a filter that does not read the table.
        column = connection.ops.quote_name(rows.model._meta.concrete_fields[0].column)
        never = f"{column} IS NULL AND {column} IS NOT NULL"
        nothing = f"DELETE FROM {relations.table(connection, rows.model)} WHERE {never}"
        text = _text(rows.query.chain(sql.DeleteQuery), connection) or nothing
    given = options.get("follow") or ()
    options["follow"] = [*links, *([given] if isinstance(given, str) else given)]
    options["cascade"] = True
    return enqueue(connection, text, **options)


def _connection(queryset: QuerySet, verb: str) -> Any:
    """Repeats Django's own checks, as its compilers would silently drop a slice or a union."""
    if not isinstance(queryset, QuerySet):
        raise InvalidStatement(
            f"{verb}() needs a QuerySet such as Model.objects.filter(...), not {type(queryset).__name__}"
        )
    query = queryset.query
    for is_found, what in [
        (query.is_sliced, "a slice"),
        (query.combinator, f"a QuerySet combined with {query.combinator}()"),
        (query.distinct_fields, "distinct() on fields"),
    ]:
        if is_found:
            raise InvalidStatement(
                f"{verb}() cannot take {what}; write {queryset.model.__name__}.objects.filter(pk__in=...) around it"
            )
    if getattr(type(queryset), verb) is not getattr(QuerySet, verb):
        raise InvalidStatement(
            f"{type(queryset).__name__} has its own {verb}(), which bgops would bypass; call it from a handler, or "
            f"start from django.db.models.QuerySet({queryset.model.__name__}) to bypass it on purpose"
        )
    alias = queryset._db or router.db_for_write(queryset.model, **queryset._hints)
    if alias not in connections:
        raise InvalidOption(f"DATABASES has no alias {alias!r}; use one of {', '.join(connections)}")
    # This refuses another kind of database before its compiler is used.
    callers.adapt(connections[alias])
    return connections[alias]


def _text(query: Any, connection: Any) -> str | None:
    """Returns None if Django knows that no row can match."""
    try:
        text, values = query.get_compiler(connection=connection).as_sql()
    except EmptyResultSet:
        return None
    if connection.features.uses_server_side_binding:
        text = _with_number_types(text, values)
    return str(connection.ops.compose_sql(text, values))


def _with_number_types(text: str, values: Sequence[object]) -> str:
    """A bound number has its own type, while `Decimal(100)` in the text would be an integer."""
    remaining = iter(values)

    def typed(found: re.Match[str]) -> str:
        name = _NUMBER_TYPES.get(type(next(remaining))) if found[0] == "%s" else None
        return f"CAST(%s AS {name})" if name else found[0]

    return re.sub("%[%s]", typed, text)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (
        FieldDoesNotExist,
        FieldError,
        ValidationError,
        TypeError,
        ValueError,
        Error,
        psycopg.Error,
    ) as error:
        raise InvalidStatement(
            f"Django cannot turn this into one statement: {error}; correct that, or use a handler"
        ) from None
