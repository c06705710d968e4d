"""A closed, full or broken standard stream gives at most one line of error, and a documented exit code."""

import fcntl
import os
import subprocess
import termios
from pathlib import Path

import pytest

from tests.support import counters, wait_until
from tests.support.commands import BGOPS, environment

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")

FULL = "error: cannot write to standard output: No space left on device\n"
CLOSED = "error: cannot write to standard output: Bad file descriptor\n"
CHATTY = """
import sys, bgops

@bgops.handler(table="t")
def count(batch):
    print("a batch", flush=True)
    print("a batch", file=sys.stderr, flush=True)
    return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
"""


def start(db, line, **streams):
    """Starts the command through a shell, which does the redirections in `line`."""
    return subprocess.Popen(
        ["sh", "-c", f'exec "$0" {line}', BGOPS],
        cwd=db.folder,
        env=environment({"BGOPS_DATABASE_URL": db.url, "PYTHONPATH": str(db.folder)}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
    )


def finish(process):
    with process:
        try:
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    return process.returncode, stdout, stderr


@pytest.mark.parametrize(
    ("line", "code", "error"),
    [
        ("metrics >/dev/full", 1, FULL),
        ("--help >/dev/full", 1, FULL),
        ("web --port 0 >/dev/full", 1, FULL),
        ("list >&-", 1, CLOSED),
        ("list --watch >&-", 1, CLOSED),
        ("list >/dev/full 2>&1", 1, ""),
        ("plan -f - <&-", 2, "error: cannot read standard input: Bad file descriptor\n"),
        ("show 99 2>/dev/full", 2, ""),
        ("show 99 2>&-", 2, ""),
        ("2>/dev/full", 2, ""),
    ],
)
def test_a_stream_that_cannot_be_used_gives_one_line_at_most(shared, line, code, error):
    assert finish(start(shared, line)) == (code, "", error)


def test_a_reader_that_has_left_ends_the_command_silently(shared):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(shared, "list --watch", stdout=writer)
    os.close(writer)
    assert finish(process) == (1, None, "")


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_a_runner_that_cannot_log_still_does_its_work(db, redirection):
    counters.create(db, rows=30)
    (db.folder / "chatty.py").write_text(CHATTY)
    db.ok("enqueue", "--import", "chatty", "--handler", "count", "--batch-size", 10)
    assert finish(start(db, f"schedule --import chatty {redirection}")) == (0, "", "")
    assert (counters.statuses(db), counters.counts(db)) == (["finished"], {1: 30})


def test_run_needs_no_standard_error(db):
    code, result, _ = finish(start(db, f"run '{counters.create(db, rows=30)}' 2>&-"))
    assert (code, counters.counts(db)) == (0, {1: 30})
    assert result.startswith("operation 1 finished")


def test_a_statement_from_a_non_blocking_pipe_is_read_to_its_end(db):
    statement = counters.create(db, rows=30)
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.write(writer, f"{statement} WHERE id <= 2".encode())
    process = start(db, "run -f -", stdin=reader)
    wait_until(lambda: not any(fcntl.ioctl(reader, termios.FIONREAD, bytes(4))), "the first part to be read")
    os.write(writer, b"0")
    os.close(writer)
    os.close(reader)
    assert (finish(process)[0], counters.counts(db)) == (0, {1: 20, 0: 10})
