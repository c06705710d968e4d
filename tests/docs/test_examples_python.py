"""Runs the commands in each Python example's README."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
from cryptography.fernet import Fernet

from tests.support import wait_until
from tests.support.pages import EXAMPLES, blocks, output_of


def readme_commands(example):
    return blocks(EXAMPLES / example / "README.md", "sh")[0]


def shell(db, example, script):
    return output_of(db, script, EXAMPLES / example)


def test_the_bigint_swap_keeps_every_id_while_the_application_writes(bare_db):
    db, stop = bare_db, threading.Event()
    start, fill, *rest = readme_commands("bigint_swap").splitlines()
    shell(db, "bigint_swap", f"{start}; {fill}")
    expected = dict(db.rows("SELECT id, body FROM events"))

    def application():
        with psycopg.connect(db.url, autocommit=True, prepare_threshold=None) as conn:
            while not stop.wait(0.005):
                body, old = f"write {len(expected)}", len(expected) * 37 % 5000 + 1
                (new,) = conn.execute("INSERT INTO events (body) VALUES (%s) RETURNING id", [body]).fetchone()
                conn.execute("UPDATE events SET body = %s WHERE id = %s", [body, old])
                expected.update({new: body, old: body})

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(application)
        try:
            shell(db, "bigint_swap", "\n".join(rest))
            db.execute(f"SELECT setval('events_id_seq', {2**31})")
            wait_until(lambda: writing.done() or 2**31 + 1 in expected, "an id beyond integer")
        finally:
            stop.set()
        writing.result()
    assert dict(db.rows("SELECT id, body FROM events")) == expected
    assert db.show("events-id-big")["rows_changed"] > 0
    constraints = """
        SELECT pg_get_constraintdef(oid) FROM pg_constraint
        WHERE conrelid = 'public.events'::regclass AND conname = 'events_pkey'"""
    assert db.value(constraints) == "PRIMARY KEY (id)"


def test_the_bigint_swap_needs_no_runner_on_an_empty_database(bare_db):
    shell(bare_db, "bigint_swap", "alembic upgrade expand; alembic downgrade base; alembic upgrade head")
    assert bare_db.value("INSERT INTO events DEFAULT VALUES RETURNING pg_typeof(id)::text") == "bigint"


def test_the_key_rotation_leaves_every_secret_readable_with_the_new_key(bare_db):
    output = shell(bare_db, "key_rotation", readme_commands("key_rotation") + 'echo "$KEY_2"')
    new = Fernet(output.split()[-1])
    rows = bare_db.rows("SELECT secret, key_version FROM credentials ORDER BY id")
    assert [(new.decrypt(secret).decode(), version) for secret, version in rows] == [
        (f"secret {n}", 2) for n in range(1, 1001)
    ]
