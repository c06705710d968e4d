"""The SQL that Alembic and Django print runs as it is."""

import subprocess
import sys

from tests.support import commands, files

REVISION = """import sqlalchemy as sa
from alembic import op

revision, down_revision = "cents", None

def upgrade():
    op.add_column("invoices", sa.Column("cents", sa.BigInteger))
    op.execute("UPDATE invoices SET cents = amount * 100")
    op.alter_column("invoices", "cents", nullable=False)
    op.create_index("by_cents", "invoices", ["cents"])
"""
ENVIRONMENT = """from alembic import context

context.configure(dialect_name="postgresql", literal_binds=True)
with context.begin_transaction():
    context.run_migrations()
"""
MIGRATION = """from django.db import migrations, models

def table(name):
    return migrations.CreateModel(name, [("id", models.AutoField(primary_key=True))], {"db_table": name})

class Migration(migrations.Migration):
    operations = [
        migrations.SeparateDatabaseAndState(state_operations=[table("customers"), table("invoices")]),
        migrations.AddField("invoices", "payer", models.ForeignKey("customers", models.PROTECT, null=True)),
        migrations.RunSQL("UPDATE invoices SET payer_id = customer"),
        migrations.AddField("customers", "code", models.CharField(max_length=9, null=True)),
        migrations.AlterField("customers", "code", models.CharField(max_length=9, default="none", db_index=True)),
    ]
"""
SETTINGS = """from psycopg.conninfo import conninfo_to_dict

options = conninfo_to_dict({!r})
name = options.pop("dbname")
DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}}}}
INSTALLED_APPS = ["billing"]
"""


def write(db, texts):
    for name, text in texts.items():
        (db.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (db.folder / name).write_text(text)


def printed(db, *words):
    environment = commands.environment({"PYTHONPATH": str(db.folder)})
    done = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=db.folder,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_alembics_offline_sql_also_records_the_revision(db):
    write(
        db,
        {"alembic.ini": "[alembic]\nscript_location = .", "env.py": ENVIRONMENT, "versions/a.py": REVISION},
    )
    kinds = files.run_file(db, printed(db, "alembic", "upgrade", "head", "--sql"))
    assert set(kinds) == {"transaction", "batches", "validate", "index"}
    assert db.value("SELECT version_num FROM alembic_version") == "cents"


def test_djangos_sqlmigrate(db):
    write(
        db,
        {
            "settings.py": SETTINGS.format(db.url),
            "billing/__init__.py": "",
            "billing/migrations/__init__.py": "",
            "billing/migrations/0001_initial.py": MIGRATION,
        },
    )
    text = printed(db, "django", "sqlmigrate", "billing", "0001", "--settings", "settings")
    assert set(files.run_file(db, text)) == {"transaction", "batches", "validate", "index"}
