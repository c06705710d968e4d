"""Faults of the server: it crashes, refuses writes, waits for a standby, or is replaced by a copy."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from bgops.embedded import SUPERUSER
from tests.support import Database, wait_until
from tests.torture.site import Site

_SYNCHRONOUS_STANDBYS = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'"
_WAITING_COMMITS = """
SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name LIKE 'bgops%'"""


def crash(site: Site) -> bool:
    site.server.crash()
    site.server.start()
    return True


def turn_read_only(site: Site, seconds: float) -> bool:
    with _setting(site.db, "default_transaction_read_only", "on"):
        time.sleep(seconds)
    wait_until(lambda: site.db.value("SHOW transaction_read_only") == "off", "the server to take writes")
    return True


def fail_over(site: Site) -> bool:
    standby = site.server.standby()
    standby.stop()
    received = site.batches()
    with suppress(AssertionError):
        wait_until(lambda: site.batches() > received + 3, "batches that the standby lacks", timeout=2)
    committed = site.batches()
    site.discard_server()
    standby.start()
    standby.promote()
    site.move_to(standby, site.db.via(standby.port))
    return site.batches() < committed


def silence_standby(site: Site, seconds: float) -> bool:
    """The standby stays connected and confirms nothing. It strikes if a COMMIT of bgops had to wait."""
    db = site.db
    with closing(site.server.standby(name="silent")) as standby:
        with _setting(db, "synchronous_standby_names", "silent"):
            wait_until(lambda: db.value(_SYNCHRONOUS_STANDBYS, role=SUPERUSER), "a synchronous standby")
            receiver = db.via(standby.port).value("SELECT pid FROM pg_stat_wal_receiver")
            os.kill(receiver, signal.SIGSTOP)
            try:
                site.tend_for(seconds)
                waiting = db.value(_WAITING_COMMITS)
            finally:
                os.kill(receiver, signal.SIGCONT)
            # This commits only when the standby has confirmed all that came before it.
            db.execute("SELECT pg_logical_emit_message(true, 'torture', '')")
        wait_until(lambda: not db.value(_SYNCHRONOUS_STANDBYS, role=SUPERUSER), "the standby to be let go")
    return waiting > 0


def dump_and_restore(site: Site) -> bool:
    """The dump is taken under working runners, and all that they commit after it is lost.

    It is restored on a new server, where tables have other oids, and transaction ids and the WAL start anew.
    """
    programs, dump = site.server.bin, site.db.folder / "dump"
    dumped = _run(programs / "pg_dump", "--format=custom", "--no-sync", "--file", dump, site.db.url)
    # pg_dump fails if a runner drops an old partition between its listing and its locking of the tables.
    if dumped.returncode and ("does not exist" in dumped.stderr or "could not open" in dumped.stderr):
        return False
    assert dumped.returncode == 0, dumped.stderr
    server, db = site.new_server()
    restored = _run(programs / "pg_restore", "--single-transaction", "--no-owner", "--dbname", db.url, dump)
    assert restored.returncode == 0, restored.stderr
    site.discard_server()
    site.move_to(server, db)
    return True


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)


@contextmanager
def _setting(db: Database, name: str, value: str) -> Iterator[None]:
    with db.connect(SUPERUSER) as administrator:
        administrator.execute(f"ALTER SYSTEM SET {name} = '{value}'")
        administrator.execute("SELECT pg_reload_conf()")
        yield
        administrator.execute(f"ALTER SYSTEM RESET {name}")
        administrator.execute("SELECT pg_reload_conf()")
