import os

import sqlalchemy as sa
from alembic import context

url = sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        # DDL that waits for its lock makes every later query wait too, so it gives up early.
        context.execute("SET lock_timeout = '5s'")
        context.run_migrations()
