import pytest

pytest.register_assert_rewrite("tests.support")

pytest_plugins = [
    "tests.support.fixtures.browsers",
    "tests.support.fixtures.databases",
    "tests.support.fixtures.environment",
    "tests.support.fixtures.network",
    "tests.support.fixtures.releases",
    "tests.support.fixtures.servers",
]
