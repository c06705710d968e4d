"""Creates the tables and makes a few changes, as an application would."""

import os
from pathlib import Path

import psycopg
from access import join, leave, share

ADA, BO, CY = 1, 2, 3
ENGINEERING, STORAGE, SUPPORT = 1, 2, 3
BACKUPS, HANDBOOK = 1, 2

with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as conn:
    conn.execute(Path(__file__).with_name("schema.sql").read_text())
    conn.execute("""
        INSERT INTO users VALUES (1, 'ada'), (2, 'bo'), (3, 'cy');
        INSERT INTO groups VALUES (1, 'engineering', NULL), (2, 'storage', 1), (3, 'support', NULL);
        INSERT INTO projects VALUES (1, 'backups'), (2, 'handbook')""")
    join(conn, ADA, ENGINEERING, 50)
    join(conn, BO, STORAGE, 30)
    join(conn, BO, SUPPORT, 30)
    join(conn, CY, SUPPORT, 30)
    share(conn, BACKUPS, STORAGE, 50)
    share(conn, BACKUPS, SUPPORT, 10)
    share(conn, HANDBOOK, SUPPORT, 30)
    leave(conn, BO, SUPPORT)
