"""Generated files give psql's schema and rows, or are refused with nothing changed.

`FILE_EXAMPLES=1000 pytest -s` runs more cases, and prints how many were refused, and why.
"""

from hypothesis import strategies as st

from tests.support import file_cases
from tests.support.triggers import trigger

SETUPS = [
    "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE;",
    "CREATE INDEX by_state ON invoices (state);",
    "CREATE VIEW owing AS SELECT id FROM invoices WHERE state = 'open';",
    "ALTER TABLE customers ADD UNIQUE (email);",
    trigger("stamp", "BEFORE UPDATE ON invoices", "NEW.state := 'edited'; RETURN NEW"),
]
# In each, the statements belong together in that order. {t} is any table.
PASSAGES = [
    ["ALTER TABLE {t} ADD {c} int", "UPDATE {t} SET {c} = id * 2", "ALTER TABLE {t} ALTER {c} SET NOT NULL"],
    [
        "ALTER TABLE {t} ADD {c} int DEFAULT 3 CHECK ({c} > 0)",
        "UPDATE {t} SET {c} = {c} + id WHERE id % 2 = 0",
    ],
    [
        "ALTER TABLE {t} ADD {c} text UNIQUE",
        "UPDATE {t} SET {c} = id WHERE {c} IS NULL",
        "ALTER TABLE {t} RENAME {c} TO {c}_new",
    ],
    [
        "ALTER TABLE {t} ADD {c} int REFERENCES tiers",
        "UPDATE {t} SET {c} = id % 2",
        "CREATE INDEX ON {t} ({c}, id)",
    ],
    ["ALTER TABLE {t} ADD {c} int", "UPDATE {t} SET {c} = id", "ALTER TABLE {t} DROP {c}"],
    [
        "ALTER TABLE invoices ADD {c} text",
        "UPDATE invoices SET {c} = c.id FROM customers c WHERE c.id = customer",
        "ALTER TABLE invoices ALTER {c} SET DEFAULT 'none'",
    ],
    [
        "ALTER TABLE invoices ADD {c} int",
        "UPDATE invoices SET {c} = amount",
        "ALTER TABLE invoices DROP amount",
    ],
    [
        "CREATE TABLE {c} (id int)",
        "INSERT INTO {c} SELECT id FROM {t}",
        "ALTER TABLE {c} ADD PRIMARY KEY (id)",
    ],
    ["CREATE TABLE {c} AS SELECT id FROM {t}", "CREATE UNIQUE INDEX ON {c} (id)", "DROP TABLE {c}"],
    [
        "CREATE TYPE {c} AS ENUM ('a')",
        "ALTER TABLE {t} ADD {c} {c}",
        "ALTER TYPE {c} ADD VALUE 'b'",
        "UPDATE {t} SET {c} = 'b'",
    ],
    ["CREATE INDEX IF NOT EXISTS {c} ON {t} ((id + 1)) WHERE id > 1", "COMMENT ON INDEX {c} IS 'new'"],
    [
        "ALTER TABLE {t} ADD CHECK (id >= 0), ADD UNIQUE (id), ADD CONSTRAINT {c} CHECK (id < 99) NOT VALID",
        "ALTER TABLE {t} VALIDATE CONSTRAINT {c}",
    ],
    ["DROP INDEX IF EXISTS by_state", "CREATE INDEX by_state ON invoices (state, id)"],
    ["DROP VIEW IF EXISTS owing", "CREATE VIEW owing AS SELECT id, customer FROM invoices"],
    [
        "ALTER TABLE invoices DROP CONSTRAINT IF EXISTS payer",
        "ALTER TABLE invoices ADD CONSTRAINT payer FOREIGN KEY (customer) REFERENCES customers ON DELETE SET NULL",
    ],
    [
        "ALTER TABLE invoices DISABLE TRIGGER USER",
        "UPDATE invoices SET customer = 2",
        "ALTER TABLE invoices ENABLE TRIGGER USER",
    ],
    [
        "ALTER TABLE customers RENAME TO clients",
        "UPDATE clients SET tier = 1",
        "ALTER TABLE clients RENAME TO customers",
    ],
    ["DELETE FROM invoices WHERE id % 7 = 0", "UPDATE invoices SET state = 'void' WHERE id > 60"],
    [
        "INSERT INTO customers (email) VALUES ('{c}')",
        "DO $$ BEGIN UPDATE tiers SET name = name || 'x'; END $$",
    ],
]


@st.composite
def cases(draw):
    passages = [
        [each.format(t=table, c=f"x{number}") for each in draw(st.sampled_from(PASSAGES))]
        for number, table in enumerate(
            draw(st.lists(st.sampled_from(["invoices", "customers", "tiers"]), min_size=2, max_size=4))
        )
    ]
    statements = []
    while left := [each for each in passages if each]:
        statements.append(draw(st.sampled_from(left)).pop(0))
    return "".join(draw(st.lists(st.sampled_from(SETUPS), unique=True))), ";\n".join(statements)


def test_a_file_gives_psqls_result_or_is_refused_with_nothing_changed(db):
    file_cases.check(db, cases())
