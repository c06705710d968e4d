"""The system's Chromium, driven by Playwright. No browser is downloaded."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playwright.sync_api import Browser, ConsoleMessage, Dialog, Page

# It reaches nothing but the test's own server.
_FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Tab:
    """A page, with its script errors and failed or blocked loads in `problems`, and what it asked in `dialogs`."""

    def __init__(self, page: "Page") -> None:
        self.page = page
        self.problems: list[str] = []
        self.dialogs: list[str] = []
        self.accepts_dialogs = True
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("console", self._note_error)
        page.on("dialog", self._answer)

    def wait_for_text(self, selector: str, text: str) -> None:
        """Returns once the element contains the text and the page's script is ready for the next click."""
        from playwright.sync_api import expect

        expect(self.page.locator(selector)).to_contain_text(text, timeout=30_000)
        self.page.wait_for_load_state()

    def _note_error(self, message: "ConsoleMessage") -> None:
        if message.type == "error":
            self.problems.append(message.text)

    def _answer(self, dialog: "Dialog") -> None:
        self.dialogs.append(dialog.message)
        if self.accepts_dialogs:
            dialog.accept()
        else:
            dialog.dismiss()


@contextmanager
def running_chromium() -> Iterator["Browser"]:
    """Playwright keeps an event loop running in this thread, so `asyncio.run` fails until this ends."""
    # Every worker collects the tests, but only the one that runs these should pay for the import.
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)) as browser,
    ):
        yield browser


@contextmanager
def new_tab(browser: "Browser") -> Iterator[Tab]:
    """It shares no cookies, cache or credentials with any other."""
    with closing(browser.new_context(viewport={"width": 1280, "height": 900})) as context:
        yield Tab(context.new_page())
