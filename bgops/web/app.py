"""The dashboard's routes. None takes SQL, and only `steer` writes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from flask import Flask, Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from bgops.api import control
from bgops.api.status import Watcher, registry_failures
from bgops.config import Database
from bgops.db.session import Connection
from bgops.errors import Error
from bgops.schema.version import require_schema
from bgops.store import identities, operations, overview
from bgops.text import with_database
from bgops.web import filters, guards, metrics, pages
from bgops.web.problems import problem_of

_STATUSES = {str(status): status for status in overview.ORDER}
_MOST_FAILURES = 100
_OPERATION = "/databases/<name>/operations/<reference>"


def create(databases: Sequence[Database], *, controls: bool = False, token: str | None = None) -> Flask:
    app, guard, watcher = Flask(__name__), guards.Guards(token), Watcher()
    by_name = {database.name: database for database in databases}
    app.config["MAX_CONTENT_LENGTH"] = 4096
    app.jinja_options = {
        "finalize": filters.as_text,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.filters.update(filters.FILTERS)
    app.jinja_env.globals.update(
        controls=controls,
        form_token=guard.form_token,
        most_counted=pages.MOST_COUNTED,
        most_marks=overview.MOST_MARKS,
    )
    app.before_request(guard.admit)
    app.after_request(guards.add_headers)
    app.register_error_handler(HTTPException, _explain_refusal)
    app.register_error_handler(Error, _explain_error)

    def named(name: str) -> Database:
        return by_name.get(name) or abort(404, "No database is configured under that name.")

    def listed(chosen: Sequence[Database], listing: pages.PageRequest) -> str:
        answers = watcher.read(chosen, partial(pages.database, listing=listing))
        problems = {name: problem_of(answer) for name, answer in answers.items() if isinstance(answer, Error)}
        return render_template("overview.html", answers=answers, listing=listing, problems=problems)

    @app.get("/")
    def front() -> str:
        return listed(databases, pages.PageRequest(search=_search(), is_summary=True))

    @app.get("/databases/<name>")
    def database(name: str) -> str:
        return listed([named(name)], _listing())

    @app.get(_OPERATION)
    def operation(name: str, reference: str) -> str:
        answer = watcher.read([named(name)], partial(pages.operation, reference=reference))[name]
        if isinstance(answer, Error):
            raise answer
        return render_template("operation.html", **answer)

    @app.get("/databases/<name>/registries/<path:registry>")
    def failures(name: str, registry: str) -> str:
        answer = watcher.read(
            [named(name)], lambda session, _: registry_failures(session, registry, _MOST_FAILURES)
        )[name]
        if isinstance(answer, Error):
            raise answer
        if answer is None:
            abort(404, "No runner has imported a registry of that name.")
        return render_template(
            "failures.html", name=name, registry=registry, failures=answer, most=_MOST_FAILURES
        )

    @app.post(f"{_OPERATION}/<any(pause, resume, cancel, retry):command>")
    def steer(name: str, reference: str, command: str) -> ResponseReturnValue:
        if not controls:
            abort(403, "This dashboard is read-only. Start it with --controls to steer operations from it.")
        guard.require_own_form()
        with Connection(named(name).url or "") as connection:
            require_schema(connection)
            found = operations.load(connection, identities.resolve(connection, reference)).id
            channel = operations.CHANNEL.set(", from the dashboard")
            try:
                control.steer(connection, found, command)
            finally:
                operations.CHANNEL.reset(channel)
        return redirect(url_for("operation", name=name, reference=found), 303)

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(
            metrics.text(watcher.read(databases, metrics.read)), content_type=metrics.CONTENT_TYPE
        )

    return app


def _search() -> str | None:
    search = request.args.get("search", "").strip()
    if "\0" in search:
        abort(400, "A search cannot have a NUL character in it.")
    return search or None


def _listing() -> pages.PageRequest:
    status = request.args.get("status")
    if status is not None and status not in _STATUSES:
        abort(400, f"The status is one of {', '.join(_STATUSES)}.")
    listing = pages.PageRequest(_STATUSES.get(status or ""), _search(), backwards="before" in request.args)
    beyond = request.args.get("before" if listing.backwards else "after")
    if beyond is None:
        return listing
    place = re.fullmatch(rf"({status or '|'.join(_STATUSES)})-([0-9]{{1,18}})", beyond)
    if place is None:
        abort(400, "There is no such page. Begin again from the first.")
    return replace(listing, beyond=(_STATUSES[place[1]], int(place[2])))


def _explain_refusal(error: HTTPException) -> ResponseReturnValue:
    page = render_template("problem.html", title=error.name, message=error.description, is_transient=False)
    return page, error.code or 500, error.get_headers()


def _explain_error(error: Error) -> ResponseReturnValue:
    problem, where = problem_of(error), request.view_args or {}
    page = render_template(
        "problem.html",
        title=problem.title,
        message=with_database(str(error), where.get("name", "")),
        is_transient=problem.code == 503,
        command=where.get("command"),
        # A control's address cannot be fetched again, so the page follows its operation instead.
        address="command" in where and url_for("operation", name=where["name"], reference=where["reference"]),
    )
    return page, problem.code
