"""Reads `on_delete` from the models, as the catalog's foreign keys do not have it."""

from typing import Any

from django.db import models
from django.db.models import signals
from django.db.models.deletion import get_candidate_relations_to_delete

from bgops.cascade import following
from bgops.errors import InvalidStatement

_ON_DELETE = {getattr(models, name): name for name in following.MODEL_ACTIONS}
# From Django 6.1, the foreign key itself can have the action, and a cascade reads that from the catalog.
_LEFT_TO_THE_KEY = [
    getattr(models, name, models.DO_NOTHING)
    for name in ("DO_NOTHING", "DB_CASCADE", "DB_SET_NULL", "DB_SET_DEFAULT")
]
_WAY_OUT = "use a handler that calls QuerySet.delete()"


def table(connection: Any, model: Any) -> str:
    return str(connection.ops.quote_name(model._meta.db_table))


def links(connection: Any, root: Any, *, needs_signals: bool) -> list[str]:
    """The links that deleting from `root` follows. Refuses what would give another result than Django's."""
    _require_own_rows(root, None)
    deleted, found = [root], set()
    for model in deleted:  # which grows meanwhile
        _require_no_python(model, needs_signals=needs_signals)
        for relation in get_candidate_relations_to_delete(model._meta):
            field, child = relation.field, relation.related_model
            if field.remote_field.on_delete in _LEFT_TO_THE_KEY:
                continue
            on_delete = _on_delete(field, child)
            ends = [
                f"{table(connection, end.model)}.{connection.ops.quote_name(end.column)}"
                for end in (field, field.target_field)
            ]
            found.add(following.model_link(ends[0], ends[1], on_delete))
            if on_delete == "CASCADE":
                _require_own_rows(child, field)
                if child not in deleted:
                    deleted.append(child)
    return sorted(found)


def _on_delete(field: Any, child: Any) -> str:
    name = f"{child._meta.label}.{field.name}"
    if not isinstance(field, models.ForeignKey):
        raise InvalidStatement(f"{name} is not a ForeignKey, so bgops cannot follow it; {_WAY_OUT}")
    if field.remote_field.on_delete not in _ON_DELETE:
        raise InvalidStatement(
            f"{name} has an on_delete that bgops cannot follow, as it is none of {', '.join(_ON_DELETE.values())} "
            f"and DO_NOTHING; {_WAY_OUT}"
        )
    if child._base_manager.all().query.where:
        raise InvalidStatement(f"the base manager of {child._meta.label} hides rows from {name}; {_WAY_OUT}")
    return _ON_DELETE[field.remote_field.on_delete]


def _require_own_rows(model: Any, reached_by: Any) -> None:
    """Django also deletes a row's part in each parent's table, which is against the direction of that link."""
    for parent, link in model._meta.concrete_model._meta.parents.items():
        if link and link != reached_by:
            own_way = (
                "" if reached_by else f"delete through {parent.__name__}.objects.filter(pk__in=...), or "
            )
            raise InvalidStatement(
                f"{model._meta.label} keeps part of each row in the table of {parent._meta.label}; "
                f"{own_way}{_WAY_OUT}"
            )


def _require_no_python(model: Any, *, needs_signals: bool) -> None:
    for field in model._meta.private_fields:
        if hasattr(field, "bulk_related_objects"):
            raise InvalidStatement(
                f"{model._meta.label}.{field.name} is a generic relation, which bgops cannot follow; {_WAY_OUT}"
            )
    if needs_signals and not model._meta.auto_created:
        for name in ("pre_delete", "post_delete"):
            if getattr(signals, name).has_listeners(model):
                raise InvalidStatement(
                    f"{model._meta.label} has a {name} receiver, and bgops sends no signals; give signals=False to "
                    f"delete without them, or {_WAY_OUT}"
                )
