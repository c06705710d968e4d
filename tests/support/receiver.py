"""A real HTTP server on loopback that takes notifications."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

SECRET = "T0-s3cret-B0"


class _Handler(BaseHTTPRequestHandler):
    server: "Receiver"

    def do_POST(self) -> None:
        status = self.server.status
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answering.wait()
        with suppress(OSError):
            self.send_response(status, f"about {self.path}")
            self.send_header("Location", self.path)
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Receiver(ThreadingHTTPServer):
    """It refuses connections until `up`, and keeps each request waiting while `answering` is clear."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{SECRET}"
        self.status, self.retry_after = 200, "0"
        self.posts: list[dict[str, Any]] = []
        self.answering = threading.Event()
        self.answering.set()
        self.is_up = False

    def up(self) -> None:
        self.server_activate()
        self.is_up = True
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def events(self) -> list[tuple[str, int]]:
        return sorted((post["event"], post["id"]) for post in self.posts)


@contextmanager
def reserved_receiver() -> Iterator[Receiver]:
    with Receiver() as receiver:
        try:
            yield receiver
        finally:
            receiver.answering.set()
            if receiver.is_up:
                receiver.shutdown()
