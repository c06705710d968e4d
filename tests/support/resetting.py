"""Returns a used database to the state of a new one, so that the next test finds its backends warm.

Nothing here knows bgops's schema. The test's schemas and its objects in `public` are dropped, every table and
sequence gets its first contents back, and then the catalogs must be as they were. If they are not, the database
is not reused. A small table may keep up to 32 kB of dead rows, so a test that counts the pages of one needs a new
database.
"""

import psycopg
from psycopg import sql

_CATALOGS = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r' AND NOT relisshared
      AND relname NOT IN ('pg_class', 'pg_statistic')
    ORDER BY 1"""

# An insert or an update leaves a row that is newer than the snapshot, and a delete changes the count.
_CHANGES = "SELECT count(*), count(*) FILTER (WHERE age(xmin) < (SELECT age('{xid}'::xid))) FROM {rows}"

_IS_NOT_BUILT_IN = "c.oid >= 16384"

_OTHER_ROWS = [
    f"pg_class c WHERE NOT {_IS_NOT_BUILT_IN}",
    # Autovacuum analyzes the catalogs every few tests, which changes no plan of a query on a table.
    "pg_statistic WHERE starelid >= 16384",
    "pg_database WHERE datname = current_database()",
    "pg_db_role_setting WHERE setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())",
]

# TRUNCATE rewrites these rows, so they are compared by value. A table's row estimate counts, as plans depend on it.
_RELATIONS = f"""
    SELECT count(*), sum(hashtext((
        oid, relname, relnamespace, relowner, relam, reltablespace, reltoastrelid, relpersistence, relnatts,
        relchecks, relhasindex, relhasrules, relhastriggers, relhassubclass, relrowsecurity, relforcerowsecurity,
        relreplident, relispartition, relacl, reloptions, relpartbound, CASE relkind WHEN 'r' THEN reltuples END
    )::text))
    FROM pg_class c WHERE {_IS_NOT_BUILT_IN}"""

_TABLES = f"""
    SELECT c.oid::regclass::text, string_agg(quote_ident(attname), ', ' ORDER BY attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    WHERE {_IS_NOT_BUILT_IN} AND relkind = 'r' GROUP BY c.oid"""

_SEQUENCES = f"SELECT oid::regclass::text FROM pg_class c WHERE {_IS_NOT_BUILT_IN} AND relkind = 'S'"

# TRUNCATE makes every backend read the table's definition and plan its queries again, so small tables avoid it.
_EMPTYING = f"""
    SELECT string_agg(CASE WHEN pg_relation_size(oid) > 32768 THEN format('TRUNCATE %s CASCADE', oid::regclass)
                           ELSE format('DELETE FROM ONLY %s', oid::regclass) END, '; ')
    FROM pg_class c
    WHERE {_IS_NOT_BUILT_IN} AND relkind = 'r' AND pg_relation_size(oid) > 0"""

_DROPS = """
    SELECT string_agg(format('DROP %%s IF EXISTS %%s CASCADE', type, identity), '; ' ORDER BY objid DESC)
    FROM (SELECT classid, objid FROM pg_depend
          WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'public'::regnamespace AND deptype = 'n'
          UNION ALL
          SELECT tableoid, oid FROM pg_namespace WHERE oid <> ALL (%s::oid[]) AND nspname !~ '^pg_') AS made,
         pg_identify_object(classid, objid, 0)"""

# As a replica, the session fires no triggers and checks no foreign keys.
_SETTINGS = "SET session_replication_role = replica; SET lock_timeout = '1s'; SET jit = off"


class Snapshot:
    """What a new database holds. Both methods take a superuser's connection."""

    def __init__(self, connection: psycopg.Connection) -> None:
        (xid,) = connection.execute("SELECT pg_current_xact_id()::xid::text").fetchone()
        self._schemas = [oid for (oid,) in connection.execute("SELECT oid FROM pg_namespace")]
        catalogs = [name for (name,) in connection.execute(_CATALOGS)]
        changes = [_CHANGES.format(xid=xid, rows=rows) for rows in (*catalogs, *_OTHER_ROWS)]
        self._fingerprint_query = " UNION ALL ".join([*changes, _RELATIONS])
        self._fingerprint = connection.execute(self._fingerprint_query).fetchall()
        self._refill = "; ".join([*_inserts(connection), *_sequence_positions(connection)])

    def restore(self, connection: psycopg.Connection) -> bool:
        """Returns whether the database is now as good as new."""
        try:
            connection.execute(_SETTINGS)
            if drops := connection.execute(_DROPS, [self._schemas]).fetchone()[0]:
                connection.execute(drops)
            if emptying := connection.execute(_EMPTYING).fetchone()[0]:
                connection.execute(emptying)
            connection.execute(f"{self._refill}; SELECT pg_stat_reset()")
            return connection.execute(self._fingerprint_query).fetchall() == self._fingerprint
        except psycopg.Error:
            return False


def _inserts(connection: psycopg.Connection) -> list[str]:
    statements = []
    for table, columns in connection.execute(_TABLES).fetchall():
        if rows := connection.execute(f"SELECT array_agg(whole)::text FROM ONLY {table} whole").fetchone()[0]:
            source = f"SELECT {columns} FROM unnest({sql.quote(rows)}::{table}[])"
            statements.append(f"INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE {source}")
    return statements


def _sequence_positions(connection: psycopg.Connection) -> list[str]:
    statements = []
    for (sequence,) in connection.execute(_SEQUENCES).fetchall():
        value, is_called = connection.execute(f"SELECT last_value, is_called FROM {sequence}").fetchone()
        statements.append(f"SELECT setval({sql.quote(sequence)}, {value}, {is_called})")
    return statements
