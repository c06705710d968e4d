"""The statuses of operations and of jobs. A named query writes one as `%(QUEUED)s`."""

from enum import IntEnum


class Status(IntEnum):
    QUEUED = 0
    ACTIVE = 1
    HELD = 2
    FINISHED = 3
    FAILED = 4
    PAUSED = 5
    CANCELLED = 6

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def goes_on(self) -> bool:
        """Whether it will get further without anyone's help."""
        return self in (Status.QUEUED, Status.ACTIVE, Status.HELD)

    @property
    def is_final(self) -> bool:
        return self in (Status.FINISHED, Status.CANCELLED)


class JobStatus(IntEnum):
    PENDING = 0
    WAITING = 2
    SUCCEEDED = 3
    FAILED = 4
