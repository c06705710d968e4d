"""Real Chromium, driven through its DevTools pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tests.support.waiting import wait_until

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # It reaches nothing but the test's own server.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Chromium reads commands from descriptor 3 and answers on 4.
_PIPED = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Browser:
    """One tab. `problems` are its script errors and failed or blocked loads, and `dialogs` what it asked."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self._unread, self._sent, self._tab = process, b"", 0, {}
        self.problems: list[str] = []
        self.dialogs: list[str] = []
        self.says_yes = True
        target = self.call("Target.createTarget", url="about:blank")
        self._tab = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def open(self, url: str) -> None:
        self.evaluate("window.isOld = true")
        self.call("Page.navigate", url=url)
        self.wait_for("!window.isOld && document.readyState === 'complete'")

    def evaluate(self, expression: str) -> Any:
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def wait_for(self, expression: str) -> None:
        def holds() -> bool:
            # A page that is being left answers with an error.
            with suppress(RuntimeError):
                return self.evaluate(f"Boolean({expression})")
            return False

        wait_until(holds, expression)

    def text(self, selector: str) -> str:
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def wait_for_text(self, selector: str, text: str) -> None:
        self.wait_for(
            f"document.readyState === 'complete' && document.querySelector({selector!r})?.innerText.includes({text!r})"
        )

    def click(self, selector: str) -> None:
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)

    def call(self, method: str, **parameters: object) -> Any:
        number = self._send(method, parameters)
        while (message := self._receive()).get("id") != number:
            self._notice(message.get("method"), message.get("params"))
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def _notice(self, event: str | None, about: Any) -> None:
        if event == "Page.javascriptDialogOpening":
            self.dialogs.append(about["message"])
            self._send("Page.handleJavaScriptDialog", {"accept": self.says_yes})
        elif event == "Runtime.exceptionThrown":
            self.problems.append(str(about["exceptionDetails"]))
        elif event == "Log.entryAdded" and about["entry"]["level"] == "error":
            self.problems.append(about["entry"]["text"])

    def _send(self, method: str, parameters: object) -> int:
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": parameters, **self._tab}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        return self._sent

    def _receive(self) -> Any:
        pipe = self._process.stdout.fileno()
        while b"\0" not in self._unread:
            data = select.select([pipe], [], [], 60)[0] and os.read(pipe, 1 << 20)
            assert data, "Chromium stopped answering"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def running_browser() -> Iterator[Browser]:
    with tempfile.TemporaryDirectory(prefix="bgops-browser-", ignore_cleanup_errors=True) as home:
        # Chromium's sandbox does not work for root.
        flags = [*_FLAGS, f"--user-data-dir={home}", "--window-size=1280,900"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        with subprocess.Popen(
            ["sh", "-c", _PIPED, "sh", find_chromium(), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "HOME": home, "TMPDIR": home},
            start_new_session=True,
        ) as process:
            try:
                yield Browser(process)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
