"""What bgops raises. Each message names the cause and the way out."""


class Error(Exception):
    """The base of every error that bgops raises."""


class Refused(Error):
    """The request cannot be carried out as given. Nothing was queued or changed."""


class InvalidStatement(Refused):
    """The statement is wrong, or running it in batches would change its meaning."""


class Denied(InvalidStatement):
    """The role lacks a right that the statement needs."""


class InvalidOption(Refused):
    """An option, a connection string or a config file is wrong."""


class NotInstalled(Refused):
    """The bgops schema is missing, out of reach, or of another version."""


class NoAccess(NotInstalled):
    """The role may not use the bgops schema."""


class OtherVersion(NotInstalled):
    """The bgops schema is of another revision."""


class Conflict(Refused):
    """The request conflicts with an earlier operation, or with the operation's own status."""


class UnknownOperation(Refused):
    """No operation has this id or name."""


class NotFinished(Error):
    """An operation that was required to be finished has not finished."""


class DatabaseError(Error):
    """The server reported an error, or the connection to it failed (`sqlstate` is then in class 08)."""

    def __init__(
        self, message: str, sqlstate: str = "08006", hint: str | None = None, *, has_context: bool = False
    ) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.hint = hint
        self.has_context = has_context  # as when a trigger raised it, whose message may quote anything
