"""What the dashboard masks."""

import pytest

from bgops.text import mask_connection_strings


@pytest.mark.parametrize(
    "text",
    [
        "UPDATE u SET password=NULL,email='gone' WHERE id = 1",
        "UPDATE u SET host=1, password=2, port=3",
        "UPDATE u SET site='http://a:80',email='a@b'",
    ],
)
def test_sql_is_left_as_it_is(text):
    assert mask_connection_strings(text) == text


@pytest.mark.parametrize(
    "form",
    [
        "dblink('host=db password={} user=app', 'x')",
        "password = {} dbname=x",
        "'postgresql://app:{}@db/x',email='a@b'",
        "postgresql://db/x?user=a&password={}&port=1",
    ],
)
def test_a_connection_string_loses_only_its_password(form):
    assert mask_connection_strings(form.format("hunter2")) == form.format("***")
