"""Runs the commands in each Python example's README."""

from cryptography.fernet import Fernet

from tests.support.pages import EXAMPLES, blocks, output_of


def readme_commands(example):
    return blocks(EXAMPLES / example / "README.md", "sh")[0]


def shell(db, example, script):
    return output_of(db, script, EXAMPLES / example)


def test_the_bigint_swap_runs_the_file_that_check_prints(bare_db):
    output = shell(bare_db, "bigint_swap", readme_commands("bigint_swap"))
    assert " ".join((EXAMPLES / "bigint_swap/widen.sql").read_text().split()) in output
    bare_db.execute("""SELECT setval('accounts_id_seq', 5000000000);
        WITH new AS (INSERT INTO accounts (name) VALUES ('late') RETURNING id) INSERT INTO events
            (account_id) TABLE new""")
    assert bare_db.rows("SELECT count(*), max(account_id) FROM events") == [(12001, 5000000001)]


def test_the_key_rotation_leaves_every_secret_readable_with_the_new_key(bare_db):
    output = shell(bare_db, "key_rotation", readme_commands("key_rotation") + 'echo "$KEY_2"')
    new = Fernet(output.split()[-1])
    rows = bare_db.rows("SELECT secret, key_version FROM credentials ORDER BY id")
    assert [(new.decrypt(secret).decode(), version) for secret, version in rows] == [
        (f"secret {n}", 2) for n in range(1, 1001)
    ]
