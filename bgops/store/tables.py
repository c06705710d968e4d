"""The readable definition of bgops's tables. A test holds it equal to what the migrations make.

No foreign key joins the partitioned tables: it would make dropping a partition take more locks. Rows of one
operation share its `partition` instead, and are dropped together.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, REGCLASS

metadata = sa.MetaData(schema="bgops")

Time = sa.DateTime(timezone=True)
Key = ARRAY(sa.Text)  # one text for each column of the key
PARTITIONED: dict[str, Any] = {"postgresql_partition_by": "LIST (partition)"}


class Lsn(sa.types.UserDefinedType[str]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "pg_lsn"


def needed(name: str, kind: Any, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(
        name, kind, nullable=False, autoincrement=False, server_default=sa.text(default) if default else None
    )


def optional(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind)


def key(*columns: str) -> sa.PrimaryKeyConstraint:
    return sa.PrimaryKeyConstraint(*columns)


def check(name: str, condition: str) -> sa.CheckConstraint:
    return sa.CheckConstraint(condition, name=name)


def index(name: str, *columns: str, where: str | None = None, **options: Any) -> sa.Index:
    named = {f"postgresql_{option}": value for option, value in options.items()}
    return sa.Index(name, *columns, postgresql_where=sa.text(where) if where else None, **named)


# One row: the switch of `pause --all`, and the settings that a config stores.
control = sa.Table(
    "control",
    metadata,
    needed("is_only_row", sa.Boolean, "true"),
    optional("paused_at", Time),
    optional("paused_by", sa.Text),
    optional("runner_seen_at", Time),
    needed("time_slice", sa.Interval, "'5 seconds'"),
    needed("partition_age", sa.Interval, "'14 days'"),
    needed("partition_size", sa.BigInteger, "104857600"),
    needed("retention", sa.Interval, "'14 days'"),
    key("is_only_row"),
    check("control_has_one_row", "is_only_row"),
)

statuses = sa.Table(
    "statuses", metadata, needed("status", sa.SmallInteger), needed("name", sa.Text), key("status")
)

# Every change of status that is allowed, and why it happens.
transitions = sa.Table(
    "transitions",
    metadata,
    needed("from_status", sa.SmallInteger),
    needed("to_status", sa.SmallInteger),
    needed("reason", sa.Text),
    key("from_status", "to_status"),
)

# New operations go to the highest number.
partitions = sa.Table(
    "partitions",
    metadata,
    needed("number", sa.Integer),
    needed("opened_at", Time, "now()"),
    optional("closed_at", Time),
    key("number"),
)

operations = sa.Table(
    "background_operation_workers",
    metadata,
    needed("id", sa.BigInteger, "nextval('bgops.operation_ids')"),
    needed("partition", sa.Integer),
    needed("status", sa.SmallInteger, "0"),
    needed("created_at", Time, "clock_timestamp()"),
    # What the pick orders by. NULL while the operation has a slot, is behind another, or needs a person.
    optional("due_at", Time),
    optional("on_hold_until", Time),
    optional("started_at", Time),
    optional("finished_at", Time),
    # The work.
    optional("name", sa.Text),
    needed("table_name", sa.Text),
    needed("relation", REGCLASS),
    needed("family", ARRAY(REGCLASS)),  # the walked table with its partitions and children
    optional("handler", sa.Text),  # what a runner must have imported
    needed("definition", JSONB),
    needed("walk", JSONB),
    needed("settings", JSONB),
    needed("options", JSONB, "'{}'"),
    needed("defaults", JSONB, "'{}'"),  # pacing from the config that it was queued under
    # Its place in line.
    needed("ordered", sa.Boolean, "true"),
    needed("after_ids", ARRAY(sa.BigInteger), "'{}'"),
    optional("blocked_by", sa.BigInteger),
    # Its range, once that is fixed. The jobs hold the rest.
    needed("bounded", sa.Boolean, "false"),
    optional("first_key", Key),
    optional("estimated_rows", sa.BigInteger),
    needed("bad_rows", sa.BigInteger, "0"),
    optional("paused_by", sa.Text),  # person, interrupt, canary or predecessor
    optional("waiting_for", sa.Text),
    optional("error", sa.Text),
    # Pacing that all of its slots share.
    optional("batch_size", sa.Integer),
    optional("rows_per_second", sa.Double),
    optional("paced_until", Time),
    optional("wal_position", Lsn),
    optional("wal_paid_until", Time),
    optional("canary_passed", sa.BigInteger),
    needed("vacuumed_at_rows", sa.BigInteger, "0"),
    optional("vacuum_slot_id", sa.Uuid),
    key("id", "partition"),
    check("operation_status_is_known", "status BETWEEN 0 AND 6"),
    check("operation_is_due_only_if_queued_or_held", "due_at IS NULL OR status IN (0, 2)"),
    check("operation_queued_is_due_or_blocked", "status <> 0 OR (due_at IS NULL) = (blocked_by IS NOT NULL)"),
    check("operation_held_has_an_end", "(status = 2) = (on_hold_until IS NOT NULL)"),
    check("operation_ended_has_a_time", "(status IN (3, 6)) = (finished_at IS NOT NULL)"),
    check("operation_failed_has_an_error", "status <> 4 OR error IS NOT NULL"),
    check("operation_paused_has_a_cause", "(status = 5) = (paused_by IS NOT NULL)"),
    index("operations_due", "due_at", include=["id", "partition", "handler"], where="due_at IS NOT NULL"),
    index("operations_running", "id", where="status IN (1, 2) AND due_at IS NULL"),
    index("operations_blocked", "blocked_by", where="blocked_by IS NOT NULL"),
    index(
        "operations_in_line",
        "family",
        using="gin",
        where="ordered AND finished_at IS NULL",
        **{"with": {"fastupdate": "off"}},
    ),
    index("operations_by_status", "status", "id"),
    index("operations_swept", "handler", "id", where="status = 3 AND handler LIKE 'reconciler:%'"),
    **PARTITIONED,
)

# A job covers the keys above `after_key`, up to and including `last_key`, and is done up to `cursor_key`.
jobs = sa.Table(
    "background_operation_jobs",
    metadata,
    needed("id", sa.BigInteger, "nextval('bgops.job_ids')"),
    needed("partition", sa.Integer),
    needed("operation_id", sa.BigInteger),
    needed("status", sa.SmallInteger, "0"),  # 0 pending, 2 waiting, 3 succeeded, 4 failed
    optional("after_key", Key),
    optional("cursor_key", Key),
    needed("last_key", Key),
    optional("slot_id", sa.Uuid),
    optional("retry_at", Time),
    needed("rows_examined", sa.BigInteger, "0"),
    needed("rows_changed", sa.BigInteger, "0"),
    needed("batches", sa.BigInteger, "0"),
    optional("sqlstate", sa.Text),
    optional("error", sa.Text),
    key("operation_id", "id", "partition"),
    check("job_status_is_known", "status IN (0, 2, 3, 4)"),
    check("job_waiting_has_an_end", "(status = 2) = (retry_at IS NOT NULL)"),
    check("job_in_trouble_has_an_error", "(status IN (2, 4)) = (error IS NOT NULL)"),
    check("job_succeeded_is_at_its_end", "status <> 3 OR cursor_key IS NOT DISTINCT FROM last_key"),
    index("jobs_left", "operation_id", "status", where="status <> 3"),
    **PARTITIONED,
)

# Who did what. Of the routine events, which runners cause, only the latest are kept.
events = sa.Table(
    "events",
    metadata,
    needed("id", sa.BigInteger, "nextval('bgops.event_ids')"),
    needed("partition", sa.Integer),
    needed("operation_id", sa.BigInteger),
    needed("happened_at", Time, "clock_timestamp()"),
    needed("actor", sa.Text),
    needed("event", sa.Text),
    optional("detail", sa.Text),
    needed("routine", sa.Boolean, "false"),
    key("operation_id", "id", "partition"),
    **PARTITIONED,
)

# An operation's totals over time, for its chart. The last says when it last made progress.
samples = sa.Table(
    "samples",
    metadata,
    needed("partition", sa.Integer),
    needed("operation_id", sa.BigInteger),
    needed("batches", sa.BigInteger),
    needed("rows_examined", sa.BigInteger),
    needed("rows_changed", sa.BigInteger),
    needed("taken_at", Time, "clock_timestamp()"),
    key("operation_id", "batches", "partition"),
    **PARTITIONED,
)

# One row: what the jobs of dropped partitions had done, so that the metrics' counters never go down.
dropped_totals = sa.Table(
    "dropped_totals",
    metadata,
    needed("is_only_row", sa.Boolean, "true"),
    needed("batches", sa.BigInteger, "0"),
    needed("rows_examined", sa.BigInteger, "0"),
    needed("rows_changed", sa.BigInteger, "0"),
    key("is_only_row"),
    check("dropped_totals_has_one_row", "is_only_row"),
)

# Kept for good. `outcome` and `operation` are filled in when the operation's partition is dropped.
identities = sa.Table(
    "identities",
    metadata,
    needed("identity", sa.Text),
    needed("fingerprint", sa.Text),
    needed("operation_id", sa.BigInteger),
    optional("verified_at", Time),
    optional("outcome", JSONB),
    optional("operation", JSONB),
    key("identity"),
    index("identities_by_operation", "operation_id"),
)

pools = sa.Table(
    "pools",
    metadata,
    needed("name", sa.Text),
    needed("capacity", sa.Integer),
    optional("wanted_at", Time),  # when a runner last had due work and found no free slot
    key("name"),
    check("pool_has_room", "capacity > 0"),
)

# A slot counts until its row is deleted, by its holder or, once it has expired, by any runner.
slots = sa.Table(
    "slots",
    metadata,
    needed("id", sa.Uuid),
    needed("pool", sa.Text),
    needed("runner", sa.Text),
    optional("operation_id", sa.BigInteger),
    needed("taken_at", Time, "clock_timestamp()"),
    needed("expires_at", Time),
    key("id"),
)

# Only so that an operation can say that no runner could work it.
runners = sa.Table(
    "runners",
    metadata,
    needed("id", sa.Uuid),
    needed("name", sa.Text),
    optional("operation_ids", ARRAY(sa.BigInteger)),  # NULL for any
    needed("handlers", ARRAY(sa.Text)),
    needed("expires_at", Time),
    key("id"),
)

recurring = sa.Table(
    "recurring",
    metadata,
    needed("name", sa.Text),
    needed("cron", sa.Text),
    needed("timezone", sa.Text),
    needed("ticked_at", Time),
    optional("operation_id", sa.BigInteger),
    optional("error", sa.Text),
    key("name"),
)

# `key` is a registry item's key, or a hash of a reconciler's scope.
marks = sa.Table(
    "marks",
    metadata,
    needed("target", sa.Text),
    needed("is_background", sa.Boolean, "false"),
    needed("id", sa.BigInteger, "nextval('bgops.mark_ids')"),
    needed("key", sa.Text),
    needed("is_removal", sa.Boolean, "false"),
    optional("scope", JSONB),
    optional("operation_id", sa.BigInteger),  # the sweep that made it
    needed("created_at", Time, "now()"),
    needed("attempts", sa.Integer, "0"),
    optional("retry_at", Time),
    optional("error", sa.Text),
    key("target", "is_background", "id"),
    index("marks_by_key", "target", "key"),
    index("marks_by_operation", "operation_id", where="operation_id IS NOT NULL"),
)

registries = sa.Table(
    "registries",
    metadata,
    needed("name", sa.Text),
    needed("relation", REGCLASS),
    optional("source", sa.Text),  # the one whose existing items have been queued for registering
    key("name"),
)

# A cursor over an event table, and the ids below it that may still commit.
followed = sa.Table(
    "followed",
    metadata,
    needed("registry", sa.Text),
    needed("events", sa.Text),
    needed("relation", REGCLASS),
    optional("position", sa.BigInteger),
    needed("gaps", JSONB, "'[]'"),
    key("registry", "events"),
)

reconcilers = sa.Table(
    "reconcilers",
    metadata,
    needed("name", sa.Text),
    needed("refreshes", sa.BigInteger),
    needed("rows_written", sa.BigInteger),
    key("name"),
)
