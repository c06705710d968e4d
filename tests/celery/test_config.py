"""`register` keeps its beat entry, and the app's own, however the app is configured."""

import sys

import pytest

from tests.support.celery_apps import SETUPS, scheduled_tasks


@pytest.mark.parametrize("setup", SETUPS)
def test_beat_starts_with_both_entries(setup, tmp_path):
    assert scheduled_tasks(sys.executable, setup, tmp_path) == ["bgops.schedule", "own"]
