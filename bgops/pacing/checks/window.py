"""`--window`: run only at certain hours."""

from bgops.pacing import clock
from bgops.pacing.protocol import Check
from bgops.store.pace import SlotState
from bgops.waits import Hold, WaitKind


class WindowCheck(Check):
    def objection(self, state: SlotState) -> Hold | None:
        window = self.pacing.window
        if window and (seconds := clock.until_open(window, state.now)):
            return Hold(WaitKind.WINDOW, str(window), seconds)
        return None
