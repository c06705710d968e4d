"""Posts a notification. The URL is a secret, so no error here repeats any part of it, or of the reply."""

import base64
import html
import json
import os
import ssl
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from bgops.store.notifications import STALLED_AFTER_MINUTES, Notification
from bgops.text import one_line

_WHAT_HAPPENED = {
    "failed": "has failed",
    "paused": "was paused by bgops, and needs a person to look at it",
    "stalled": f"has made no progress for {STALLED_AFTER_MINUTES} minutes",
    "finished": "has finished",
}


class NotDelivered(Exception):
    """The receiver did not confirm the notification."""


class _NoRedirects(HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET, and lose the notification without an error."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def message(notification: Notification, database: str) -> dict[str, object]:
    reference = f"{database}:{notification.operation_id}"
    name = f" ({one_line(notification.name, 200)})" if notification.name else ""
    text = f"Operation {reference}{name} {_WHAT_HAPPENED[notification.event]}. For details, run: bgops show {reference}"
    return {
        # Slack reads <...> as a link or a mention.
        "text": html.escape(text, quote=False),
        "event": notification.event,
        "database": database,
        "id": notification.operation_id,
        "name": notification.name,
    }


def post(url: str, body: dict[str, object], timeout: float) -> None:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "bgops"}
    if credentials:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(credentials).encode()).decode()}"
    try:
        request = Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
        build_opener(_NoRedirects).open(request, timeout=timeout).close()
    except HTTPError as error:
        error.close()
        raise NotDelivered(f"the receiver answered with status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise NotDelivered(_cause(error.reason if isinstance(error, URLError) else error, timeout)) from None


def _cause(error: object, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return f"the receiver did not answer within {timeout:g} seconds"
    if isinstance(error, ssl.SSLError):
        return "the TLS connection to the receiver failed; check its certificate"
    if isinstance(error, ConnectionError) and error.errno:
        return f"the receiver cannot be reached: {os.strerror(error.errno)}"
    return f"the receiver cannot be reached ({type(error).__name__})"
