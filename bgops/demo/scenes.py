"""What the demo shows. To show more, add a scene to SCENES."""

from collections.abc import Callable
from dataclasses import dataclass

from bgops.demo import replica
from bgops.demo.stage import Stage


@dataclass(frozen=True)
class Scene:
    database: str
    about: str
    setup: str
    command: tuple[str, ...]  # queues the work, or does it
    claims: dict[str, str]  # what must be so afterwards, each with a query that returns whether it is
    prelude: Callable[[Stage], None] | None = None  # between the setup and the command
    imports: tuple[str, ...] = ()  # the modules that the runner needs


_MIGRATION = """\
ALTER TABLE orders ADD cents bigint;
UPDATE orders SET cents = total * 100;
ALTER TABLE orders ALTER cents SET NOT NULL;
CREATE INDEX ON orders (cents);
"""


def _plan_the_file(stage: Stage) -> None:
    (stage.config.parent / "cents.sql").write_text(_MIGRATION)
    stage.bgops("plan", "-f", "cents.sql", "--database", "main")


BACKFILL = Scene(
    database="main",
    about="Run a migration file that adds a required column to 200,000 orders.",
    setup="""
        CREATE TABLE orders (id bigint PRIMARY KEY, total numeric(8, 2) NOT NULL);
        INSERT INTO orders SELECT n, n % 50000 / 100.0 FROM generate_series(1, 200000) n""",
    prelude=_plan_the_file,
    command=("enqueue", "-f", "cents.sql"),
    claims={
        "all 200,000 orders have the right cents, and an index on them": """
            SELECT count(*) = 200000 AND to_regclass('orders_cents_idx') IS NOT NULL FROM orders
                WHERE cents = id % 50000""",
    },
)

PURGE = Scene(
    database="ci",
    about="Purge the expired among 100,000 build logs.",
    setup="""
        CREATE TABLE logs (build bigint, step int, expires_at timestamptz NOT NULL, PRIMARY KEY (build, step));
        INSERT INTO logs
        SELECT build, step, now() + CASE WHEN build % 5 < 3 THEN interval '-1 day' ELSE interval '1 year' END
        FROM generate_series(1, 20000) build, generate_series(1, 5) step""",
    command=("enqueue", "DELETE FROM logs WHERE expires_at < now()"),
    claims={
        "the 60,000 expired logs are gone, and the other 40,000 are not": """
            SELECT count(*) = 40000 AND bool_and(build % 5 >= 3) FROM logs""",
    },
)

REPLICA = Scene(
    database="sec",
    about="Copy 200 files, 25 at once, and verify each copy by its SHA-256.",
    setup="CREATE TABLE uploads (id bigint PRIMARY KEY); INSERT INTO uploads SELECT generate_series(1, 200)",
    prelude=replica.copy_and_damage,
    imports=(replica.__name__,),
    command=("registry", "reverify", "upload_registry"),
    claims={
        "all 200 copies are verified, and only the damaged one was made again": """
            SELECT count(*) = 200 AND bool_and((id = 7) = (last_synced_at > reverified_at))
            FROM upload_registry,
                 (SELECT max(created_at) AS reverified_at FROM bgops.operations) AS last
            WHERE verification_state = 2 AND verified_at > reverified_at""",
    },
)

# A state of 2 is synced and 3 is failed. A verification state of 2 is succeeded and 0 is pending.
MARKING = Scene(
    database="sec",
    about="Have every synced file of 100,000 verified again.",
    setup="""
        CREATE TABLE file_registry (
            id bigint PRIMARY KEY, state smallint NOT NULL, verification_state smallint NOT NULL,
            last_synced_at timestamptz);
        INSERT INTO file_registry
        SELECT n, CASE WHEN n % 10 = 0 THEN 3 ELSE 2 END, 2, now() FROM generate_series(1, 100000) n""",
    command=("registry", "reverify", "file_registry"),
    claims={
        "the 90,000 synced files are pending verification, and no others": """
            SELECT count(*) = 90000 AND bool_and(state = 2) FROM file_registry WHERE verification_state = 0""",
    },
)

_DISCOUNT = "UPDATE prices SET cents = cents / 2 WHERE season = 'summer'"


def _halve_the_wrong_prices(stage: Stage) -> None:
    stage.say("# A dry run shows what would change, and changes nothing.")
    stage.bgops("run", _DISCOUNT, "--dry-run", "--sample", "3", "--database", "main")
    stage.say("# Run it, and keep the old values for a week.")
    stage.bgops("run", _DISCOUNT, "--keep-undo", "7d", "--name", "sale", "--database", "main")
    stage.say("# That was the wrong season. Meanwhile the application has sold one of those products.")
    stage.execute("main", "UPDATE prices SET sold = 1 WHERE id = 2")


MISTAKE = Scene(
    database="main",
    about="Halve the wrong 1,000 prices, and undo that.",
    setup="""
        CREATE TABLE prices (id bigint PRIMARY KEY, season text NOT NULL, cents int NOT NULL, sold int NOT NULL);
        INSERT INTO prices
        SELECT n, CASE n % 2 WHEN 0 THEN 'summer' ELSE 'winter' END, 999 + n, 0 FROM generate_series(1, 2000) n""",
    prelude=_halve_the_wrong_prices,
    command=("undo", "sale"),
    claims={
        "all 2,000 prices are as they were, and the application's write is kept": """
            SELECT count(*) = 2000 AND sum(sold) = 1 FROM prices WHERE cents = 999 + id""",
    },
)

SCENES = (MISTAKE, BACKFILL, PURGE, REPLICA, MARKING)
