"""A TCP proxy on loopback that breaks connections the way networks do."""

import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from bgops.embedded.host import LOOPBACK

# Not the isolation level READ COMMITTED.
_COMMIT = re.compile(rb"COMMIT(?=[^T])")
_READY_FOR_QUERY = b"Z\x00\x00\x00\x05"


@dataclass(eq=False)
class _Trap:
    marker: bytes
    sprung: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Link:
    """A client's connection and its twin to the server. The tails find text that spans two reads."""

    client: socket.socket
    server: socket.socket
    request_tail: bytes = b""
    reply_tail: bytes = b""
    marked_for: _Trap | None = None
    caught_in: _Trap | None = None
    round_trips: int = 0
    last_marked_at: int | None = None  # its round trips when it last sent the text that is being counted

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards `port` to `target_port`."""

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._links: dict[_Link, threading.Thread] = {}
        self._trap: _Trap | None = None
        self._closing = False
        self._counted: tuple[bytes, list[int]] | None = None
        self._flowing = threading.Event()
        self._flowing.set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def cut(self) -> None:
        """Drop every open connection. New ones are still accepted."""
        with self._lock:
            for link in self._links:
                link.cut()

    def freeze(self) -> None:
        """Pass nothing in either direction, not even the end of a connection, until `thaw`."""
        self._flowing.clear()

    def thaw(self) -> None:
        self._flowing.set()

    def retarget(self, port: int) -> None:
        """Send new connections to another server. Open ones stay where they are, as after a DNS change."""
        self._target_port = port

    def drop_commit_reply(self, after: str = "") -> threading.Event:
        """Once, let a COMMIT reach the server, and drop its connection in place of the reply.

        It is the next COMMIT on a connection that sends the text `after` from now on. The returned event
        is set when the server has answered it, so its transaction is over by then.
        """
        trap = _Trap(after.encode())
        with self._lock:
            self._trap = trap
        return trap.sprung

    def round_trips_between(self, text: str) -> list[int]:
        """The list fills with each connection's round trips from one request with this text to the next."""
        self._counted = text.encode(), []
        return self._counted[1]

    def close(self) -> None:
        if self._closing:
            return
        self._closing = True
        # Closing a listener does not wake a thread that waits in accept; a connection does.
        socket.create_connection((LOOPBACK, self.port)).close()
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            threads = list(self._links.values())
        self.cut()
        self.thaw()
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            try:
                link = _Link(client, socket.create_connection((LOOPBACK, self._target_port)))
            except OSError:
                client.close()
                continue
            with self._lock:
                self._links[link] = threading.Thread(target=self._serve, args=[link], daemon=True)
                self._links[link].start()

    def _serve(self, link: _Link) -> None:
        with link.client, link.server:
            replies = threading.Thread(target=self._pump, args=[link, link.server, self._reply], daemon=True)
            replies.start()
            self._pump(link, link.client, self._request)
            replies.join()
            with self._lock:
                del self._links[link]

    def _pump(self, link: _Link, source: socket.socket, forward: Callable[[_Link, bytes], None]) -> None:
        with suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                forward(link, data)
        self._flowing.wait()
        link.cut()

    def _request(self, link: _Link, data: bytes) -> None:
        with self._lock:
            if self._trap is not None and _springs(self._trap, link, data):
                link.caught_in, self._trap = self._trap, None
            if self._counted and self._counted[0] in data:
                if link.last_marked_at is not None:
                    self._counted[1].append(link.round_trips - link.last_marked_at)
                link.last_marked_at = link.round_trips
        link.server.sendall(data)

    def _reply(self, link: _Link, data: bytes) -> None:
        link.round_trips += data.count(_READY_FOR_QUERY)
        if link.caught_in is None:
            link.client.sendall(data)
            return
        link.reply_tail += data
        if _READY_FOR_QUERY in link.reply_tail:
            link.caught_in.sprung.set()
            link.cut()


def _springs(trap: _Trap, link: _Link, data: bytes) -> bool:
    text = link.request_tail + data
    if link.marked_for is not trap:
        position = text.find(trap.marker)
        if position < 0:
            link.request_tail = text[-len(trap.marker) :]
            return False
        link.marked_for, text = trap, text[position:]
    link.request_tail = text[-len(b"COMMIT") :]
    return _COMMIT.search(text) is not None
