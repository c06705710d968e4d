import pytest

from bgops.ddl import rehearsal


@pytest.fixture
def unhurried(monkeypatch):
    """For tests of what a long rehearsal finds. On a busy machine, it would rightly stop at its time limit."""
    rehearse = rehearsal.rehearse
    monkeypatch.setattr(
        rehearsal, "rehearse", lambda *args, **options: rehearse(*args, **(options | {"time_limit": 30.0}))
    )
