"""Posts a notification. The URL is a secret, so no error here repeats any part of it, or of the reply."""

import base64
import html
import json
import os
import ssl
import time
from email.utils import mktime_tz, parsedate_tz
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

    def __init__(self, problem: str, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class _NoRedirects(HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET, and lose the notification without an error."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def message(notification: Notification, database: str) -> dict[str, object]:
    name = f" ({one_line(notification.name, 200)})" if notification.name else ""
    if notification.operation_id:
        reference = f"{database}:{notification.operation_id}"
        text = f"Operation {reference}{name} {_WHAT_HAPPENED[notification.event]}"
        command = f"bgops show {reference}"
    else:
        text = f"The recurring entry{name} was refused, and does not run"
        command = f"bgops list --database {database}"
    return {
        # Slack reads <...> as a link or a mention.
        "text": html.escape(f"{text}. For details, run: {command}", quote=False),
        "event": notification.event,
        "database": database,
        "id": notification.operation_id or None,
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
        wait = _seconds(error.headers.get("Retry-After", "0"))
        raise NotDelivered(f"the receiver answered with status {error.code}", wait) from None
    except (OSError, HTTPException, ValueError) as error:
        raise NotDelivered(_cause(error.reason if isinstance(error, URLError) else error, timeout)) from None


def _seconds(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    if date := parsedate_tz(retry_after):
        return max(mktime_tz(date) - time.time(), 0)
    return int(retry_after) if retry_after.isdecimal() else 0


def _cause(error: object, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return f"the receiver did not answer within {timeout:g} seconds"
    if isinstance(error, ssl.SSLError):
        return "the TLS connection to the receiver failed; check its certificate"
    if isinstance(error, ConnectionError) and error.errno:
        return f"the receiver cannot be reached: {os.strerror(error.errno)}"
    return f"the receiver cannot be reached ({type(error).__name__})"
