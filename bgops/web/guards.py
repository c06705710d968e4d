"""Access control: who may view the dashboard, and who may control operations from it."""

import hmac
import ipaddress
import re
import secrets

from flask import Response, abort, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode(errors="replace"))


def _given_token() -> str | None:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    # Werkzeug would read a bearer token with "=" inside as a list of parameters.
    if scheme.lower() == "bearer":
        return value.strip()
    given = request.authorization
    return (given.password if given.type == "basic" else given.token) if given else None


class Guards:
    def __init__(self, token: str | None) -> None:
        self._token = token
        # The form token is derived from the token, so that servers behind one address accept each other's
        # forms.
        key = token.encode(errors="replace") if token else secrets.token_bytes(32)
        self.form_token = hmac.new(key, b"bgops form", "sha256").hexdigest()

    def admit(self) -> None:
        if self._token:
            if not _same(_given_token(), self._token):
                raise Unauthorized(
                    "Give BGOPS_WEB_TOKEN as the password, with any user name, or as a bearer token.",
                    www_authenticate=WWWAuthenticate("basic", {"realm": "bgops", "charset": "UTF-8"}),
                )
        # This blocks DNS rebinding: another site can point its own name at this address. With a token the
        # check is not needed, because a browser does not send the token to that name.
        elif not is_loopback(re.sub(r":\d+$", "", request.headers.get("Host", "")).strip("[]")):
            abort(403, "Open the dashboard as localhost or 127.0.0.1. Any other name needs BGOPS_WEB_TOKEN.")

    def require_own_form(self) -> None:
        site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
        # Prefer the browser's Sec-Fetch-Site header, because a proxy may have rewritten the Host header.
        is_own = site == "same-origin" if site else not origin or origin.partition("://")[2] == request.host
        if not is_own or not _same(request.form.get("form_token"), self.form_token):
            abort(403, "This request did not come from the dashboard's own page. Reload it and try again.")


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
