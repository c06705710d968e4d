"""`bgops web`: its pages, its guards and the command."""

import html
import re
import signal
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

import bgops
from bgops import config
from bgops.store.overview import Sample
from bgops.web import app, charts
from tests.support.dashboard import TABLE, copy_first_operation, enqueue, start_web

OPERATION = "/databases/main/operations/1"


@pytest.fixture
def db(db):
    db.execute(TABLE)
    return db


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def client(db, *others, **options):
    return app.create([config.Database("main", db.url), *others], **options).test_client()


def words(response, code=200):
    assert response.status_code == code, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def form(web, **request):
    return {"form_token": re.search(r'name="form_token" value="(\w+)"', web.get("/", **request).text)[1]}


def test_the_overview_says_what_each_operation_waits_for(db):
    assert "No operations" in words(client(db).get("/"))
    enqueue(db, "done")
    db.cli("finalize", "done")
    enqueue(db, "waiting")
    page = words(client(db).get("/"))
    assert "2 waiting public.t UPDATE t SET n = n + 1 queued" in page
    assert "There is no runner. Start bgops schedule." in page
    assert "1 done public.t UPDATE t SET n = n + 1 finished 100% 50 ended" in page
    assert "0 of 4 slots" in page
    db.cli("pause", "--all")
    assert "All work here was paused by app" in words(client(db).get("/"))


def test_an_operations_page_has_its_sql_chart_bad_keys_and_history(db):
    sql = "UPDATE t SET n = 100 / (id - 7)"
    assert db.cli("run", sql, "--skip-errors", 1, "--name", "ratio").returncode == 1
    response = client(db).get("/databases/main/operations/ratio")
    page = words(response)
    assert f"--skip-errors 1 {sql}" in page
    assert "Rows changed 49" in page
    assert "1 bad key Key Table SQLSTATE Error 7 public.t 22012 division by zero" in page
    assert re.search(r"History .* failed the rest is done.* active .* enqueued app", page)
    assert re.search(r'<path class="examined" d="M0 [\d.VH]+H100.00"', response.text)


def test_the_chart_draws_rates_and_falls_to_nothing_while_the_operation_stands_still():
    samples = [Sample(0, 0, 0), Sample(10, 1000, 500), Sample(10.01, 1100, 550), Sample(20, 5000, 500)]
    assert charts.throughput(samples, until=40) == charts.Chart(
        0,
        40,
        400,
        "M0 75.0V75.0H25.00V0.0H50.00V100.0H100.00",
        "M0 87.5V87.5H25.00V100.0H50.00V100.0H100.00",
        None,
        1,
    )


def test_following_the_pages_meets_every_operation_once_with_trouble_first(db):
    enqueue(db, "first")
    copy_first_operation(db, finished=60, queued=60, failed=2)
    web = client(db)

    def follow(address):
        while address:
            page = web.get(address).text
            yield from map(int, re.findall(r'<tr id="operation-main-(\d+)"', page))
            address = next(map(html.unescape, re.findall(r'rel="next" href="([^"]+)"', page)), None)

    assert list(follow("/databases/main")) == [122, 123, 1, *range(62, 122), *range(61, 1, -1)]
    assert list(follow("/databases/main?status=queued")) == [1, *range(62, 122)]
    copy_first_operation(db, finished=1000)
    assert "2 failed 61 queued 1,000+ finished" in words(web.get("/"))


def test_recurring_entries_and_registries_are_shown(db):
    (db.folder / "bgops.toml").write_text(
        '[recurring.tidy]\ncron = "@yearly"\nsql = "DELETE FROM t WHERE n < 0"'
    )
    (db.folder / "ops.py").write_text(
        "import bgops\nfiles = bgops.Registry('files', capacity=3)\nfiles.sync(lambda key: 1 / key)"
    )
    files, connection = bgops.Registry("files"), db.connect()
    files.create(connection)
    files.mark(connection, [0, 1, 2])
    assert re.search("files registry 3 marked.* no runner has imported it", words(client(db).get("/")))
    assert db.bgops("schedule", "--import", "ops").returncode == 0
    page = words(client(db).get("/"))
    assert "tidy recurring 0 0 1 1 * UTC next in" in page
    assert "files registry 0 of 3 slots 2 synced 0 started 0 pending 1 failed" in page
    db.execute("DROP TABLE files")
    assert "its table was dropped" in words(client(db).get("/"))


def test_a_database_that_is_down_or_silent_is_shown_as_down_beside_the_others(db, bare_db, proxy):
    enqueue(db, "alive")
    frozen = proxy(db)
    frozen.freeze()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"postgresql://app:hunter2@127.0.0.1:{closed.getsockname()[1]}/x"
        urls = {"ci": down, "sec": db.via(frozen.port).url, "new": bare_db.url}
        web = client(db, *(config.Database(name, url) for name, url in urls.items()))
        page = words(web.get("/"))
        assert "cannot connect" in words(web.get("/databases/ci/operations/1"), 503)
    assert "Databases up 2 of 4" in page
    assert "1 alive" in page
    assert "ci down cannot connect" in page
    assert "sec down it did not answer" in page
    assert "new not installed bgops is not installed" in page
    assert "hunter2" not in page


def test_the_password_of_a_connection_string_is_masked(db):
    enqueue(db, "links", sql="UPDATE t SET n = length('postgresql://app:hunter2@db/x')")
    for address in ("/", OPERATION):
        assert "length('postgresql://app:***@db/x')" in words(client(db).get(address))


def test_a_wrong_address_is_explained(db):
    web = client(db)
    assert "no operation 9" in words(web.get("/databases/main/operations/9"), 404)
    assert "no operation 9" in words(web.get(f"/databases/main/operations/{'9' * 30}"), 404)
    assert "NUL" in words(web.get("/databases/main/operations/%00"), 400)
    assert "No database is configured" in words(web.get("/databases/nowhere"), 404)
    assert "The status is one of" in words(web.get("/databases/main?status=asleep"), 400)
    for query in ("after=x", "status=held&after=queued-1", f"after=queued-{'9' * 30}"):
        assert "no such page" in words(web.get(f"/databases/main?{query}"), 400)


def test_it_is_read_only_without_controls(db):
    enqueue(db, "kept")
    web = client(db)
    assert 'method="post"' not in web.get("/").text + web.get(OPERATION).text
    assert "read-only. Start it with --controls" in words(web.post(f"{OPERATION}/cancel"), 403)
    assert db.show(1)["status"] == "queued"


def test_the_controls_steer_and_say_why_they_cannot(db):
    db.cli("run", "UPDATE t SET n = 1 / n")
    web = client(db, controls=True)
    own = {"data": form(web), "headers": {"Origin": "http://localhost"}}
    steps = {"retry": "queued", "pause": "paused", "resume": "queued", "cancel": "cancelled"}
    for command, status in steps.items():
        assert web.post(f"{OPERATION}/{command}", **own).location == OPERATION
        assert db.show(1)["status"] == status
    assert "cannot resume operation 1: it is cancelled" in words(web.post(f"{OPERATION}/resume", **own), 409)
    assert web.post("/databases/main/operations/9/pause", **own).status_code == 404


def test_only_the_dashboards_own_form_steers(db):
    enqueue(db, "kept")
    web, cancel = client(db, controls=True), f"{OPERATION}/cancel"
    own = form(web)
    assert web.get(cancel, query_string=own).status_code == 405
    for data in ({}, {"form_token": "é"}, form(client(db, controls=True))):
        assert web.post(cancel, data=data).status_code == 403
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert web.post(cancel, data=own, headers=headers).status_code == 403, headers
    assert db.show(1)["status"] == "queued"


def test_without_a_token_it_answers_only_to_loopback_names(db):
    web = client(db)
    codes = dict.fromkeys(("localhost:9000", "127.0.0.1", "[::1]:8080", "[::1]"), 200)
    codes |= dict.fromkeys(("other.example", "localhost.example", "127.0.0.1.example:8080"), 403)
    assert {host: web.get("/metrics", headers={"Host": host}).status_code for host in codes} == codes


def test_a_token_is_needed_for_everything_once_it_is_set(db):
    enqueue(db, "kept")
    web = client(db, controls=True, token="s3cret")
    bearer = {"headers": {"Authorization": "Bearer s3cret", "Host": "ops.example"}}
    for address in ("/", OPERATION, "/metrics"):
        for wrong in ({}, {"auth": ("s3cret", "")}, {"headers": {"Authorization": "Bearer s3cre"}}):
            assert web.get(address, **wrong).status_code == 401
        assert web.get(address, auth=("anyone", "s3cret")).status_code == 200
        assert "s3cret" not in words(web.get(address, **bearer))
    assert web.post(f"{OPERATION}/pause", data=form(web, **bearer)).status_code == 401
    assert web.post(f"{OPERATION}/pause", **bearer).status_code == 403
    assert web.post(f"{OPERATION}/pause", data=form(web, **bearer), **bearer).status_code == 303


def test_the_command_serves_on_loopback_until_it_is_told_to_stop(db):
    process, address = start_web(db, fork=False)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", address)
    with build_opener(ProxyHandler({})).open(f"{address}metrics") as response:
        assert 'bgops_up{database="main"} 1.0\n' in response.read().decode()
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    process.send_signal(signal.SIGTERM)
    assert (process.wait(30), process.stderr_text) == (0, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "set BGOPS_WEB_TOKEN"),
        (["--host", ""], "set BGOPS_WEB_TOKEN"),
        (["--url", "mysql://x"], "malformed"),
        ([], "Address already in use; give another --host or --port"),
    ],
)
def test_the_command_refuses_what_it_cannot_safely_serve(db, taken_port, options, message):
    # The port is taken, so not even a missing guard would leave it listening.
    result = db.cli("web", "--port", taken_port, *options, env={"BGOPS_WEB_TOKEN": " "})
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_without_the_extra_it_says_what_to_install(db, taken_port, monkeypatch):
    monkeypatch.setitem(sys.modules, "waitress", None)
    result = db.cli("web", "--port", taken_port)
    assert result.returncode == 2
    assert "pip install 'bgops[web]'" in result.stderr
