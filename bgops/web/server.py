"""Serves the dashboard."""

import logging
import signal
import socket
from collections.abc import Callable, Sequence

from waitress.server import create_server

from bgops.config import Database
from bgops.db import urls
from bgops.errors import InvalidOption
from bgops.web import app, guards


def serve(
    databases: Sequence[Database],
    host: str,
    port: int,
    *,
    controls: bool,
    token: str | None,
    on_listening: Callable[[str], None],
) -> int:
    """Returns the signal that ended it."""
    if not token and not guards.is_loopback(host):
        raise InvalidOption(
            f"--host {host} can be reached from other machines; set BGOPS_WEB_TOKEN to a long random secret"
        )
    # Fail early on a malformed URL. Unlike a database that is down, it will not recover.
    for database in databases:
        urls.parameters(database.url or "")
    stopped_by = 0

    def stop(number: int, _: object) -> None:
        nonlocal stopped_by
        stopped_by = number
        raise SystemExit

    with _listen(host, port) as listener:
        # Waitress warns whenever a request waits for a thread.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = create_server(
            app.create(databases, controls=controls, token=token),
            sockets=[listener],
            threads=8,
            ident="bgops",
            max_request_body_size=65536,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        on_listening(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
        server.run()
    return stopped_by


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidOption(
            f"cannot listen on {host} port {port}: {cause}; give another --host or --port"
        ) from None
