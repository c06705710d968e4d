import socket
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from bgops.embedded import Server, bundled_binaries, host
from bgops.errors import Refused
from tests.support import wait_until
from tests.support.servers import local_binaries


def value(server: Server, query: str):
    with psycopg.connect(server.url("postgres")) as connection:
        return connection.execute(query).fetchone()[0]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host.LOOPBACK, port)) == 0


def test_a_server_listens_on_loopback_only_and_leaves_nothing_behind(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PGDATESTYLE", "German")
        server = Server(local_binaries(), {"application_name": "it's a \\", "listen_addresses": ""})
        server.start()
    with server:
        folder, port = server.folder, server.port
        assert value(server, "SHOW application_name") == "it's a \\"
        assert value(server, "SHOW DateStyle").startswith("ISO")
        assert value(server, "SHOW listen_addresses") == "127.0.0.1"
        assert value(server, "SHOW unix_socket_directories") == ""
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(host=host.LOOPBACK, port=port, user="postgres")
    assert not folder.exists()
    assert not listens(port)


def test_a_crashed_server_recovers_its_commits_on_the_same_port(own_server):
    cluster = own_server()
    db = cluster.database(installed=False)
    db.execute("CREATE TABLE t AS SELECT 7 AS n")
    cluster.crash()
    assert not listens(db.port)
    cluster.start()
    assert db.value("SELECT n FROM t") == 7
    assert "automatic recovery" in (cluster.server.folder / "server.log").read_text()


def test_a_standby_streams_under_its_name_and_can_be_promoted(own_server):
    primary = own_server()
    db = primary.database(installed=False)
    standby = primary.standby({"work_mem": "7MB"}, name="east")
    copy = db.via(standby.port)
    db.execute("CREATE TABLE t AS SELECT 7 AS n")
    wait_until(lambda: copy.value("SELECT to_regclass('t')"), "the table to reach the standby")
    assert primary.value("SELECT application_name FROM pg_stat_replication") == "east"
    assert copy.value("SHOW work_mem") == "7MB"
    primary.crash()
    standby.promote()
    assert copy.value("UPDATE t SET n = n + 1 RETURNING n") == 8


def test_a_copy_of_a_stopped_server_has_its_data_and_settings_of_its_own(own_server):
    cluster = own_server({"work_mem": "7MB", "temp_buffers": "9MB"})
    cluster.execute("CREATE TABLE t AS SELECT 7 AS n")
    with pytest.raises(RuntimeError, match="stop the server"):
        cluster.server.copy()
    cluster.stop()
    with cluster.server.copy({"work_mem": "5MB"}) as copy:
        assert value(copy, "UPDATE t SET n = n + 1 RETURNING n") == 8
        assert (value(copy, "SHOW work_mem"), value(copy, "SHOW temp_buffers")) == ("5MB", "9MB")
    cluster.start()
    assert cluster.value("SELECT n FROM t") == 7


def test_a_port_taken_at_the_last_moment_is_replaced(monkeypatch):
    with socket.create_server((host.LOOPBACK, 0)) as rival:
        taken, free_port = [rival.getsockname()[1]], host.free_port
        monkeypatch.setattr(host, "free_port", lambda: taken.pop() if taken else free_port())
        with Server(local_binaries()) as server:
            assert not taken
            assert value(server, "SELECT 1") == 1


def test_a_kept_server_outlives_its_process_until_its_stop_command():
    script = """
import sys
from bgops.embedded import Server
with Server(sys.argv[1]) as server:
    print(server.port, server.folder, server.keep(), sep="\\n")
"""
    output = subprocess.check_output([sys.executable, "-c", script, local_binaries()], text=True, timeout=60)
    port, folder, stop_command = output.splitlines()
    try:
        assert listens(int(port))
    finally:
        subprocess.run(stop_command, shell=True, check=True, timeout=60)
    assert not listens(int(port))
    assert not Path(folder).exists()


def test_a_failed_start_gives_the_reason_and_cleans_up(monkeypatch):
    folder = host.make_folder()
    monkeypatch.setattr(host, "make_folder", lambda: folder)
    with pytest.raises(Refused, match="no_such_setting"):
        Server(local_binaries(), {"no_such_setting": "1"}).start()
    assert not folder.exists()


def test_a_folder_without_a_server_is_refused(tmp_path):
    with pytest.raises(Refused, match="has no initdb"):
        Server(tmp_path).start()


def test_without_the_demo_extra_the_refusal_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pixeltable_pgserver", None)
    with pytest.raises(Refused, match=r"bgops\[demo\]"):
        bundled_binaries()
