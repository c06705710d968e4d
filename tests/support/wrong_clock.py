"""A proxy that makes a real standby's clock look wrong to its primary."""

import re
import struct
from typing import Any

from tests.support.proxy import Proxy

# A standby's status update: its header, three WAL positions, and then its clock in microseconds.
_STATUS_UPDATE = re.compile(rb"(d\x00\x00\x00\x26r.{24})(.{8})", re.DOTALL)


class WrongClock(Proxy):
    def __init__(self, target_port: int, seconds_ahead: int) -> None:
        self._shift = seconds_ahead * 1_000_000
        super().__init__(target_port)

    def _request(self, link: Any, data: bytes) -> None:
        super()._request(link, _STATUS_UPDATE.sub(self._shifted, data))

    def _shifted(self, update: re.Match[bytes]) -> bytes:
        return update[1] + struct.pack("!q", struct.unpack("!q", update[2])[0] + self._shift)
