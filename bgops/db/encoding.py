"""Makes an error's text fit the database's encoding, so that storing it cannot fail."""

from bgops.db.session import Session


def storable(session: Session, text: str) -> str:
    """Outside UTF-8, anything but ASCII is written as an escape. Use this only for messages, never for data."""
    text = text.replace("\0", " ")
    if text.isascii():
        return text
    is_utf8 = session.run("SHOW server_encoding").rows[0]["server_encoding"] == "UTF8"
    return text.encode("utf-8" if is_utf8 else "ascii", "backslashreplace").decode()
