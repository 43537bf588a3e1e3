"""The conformance suite: every test in this folder that asks for `q` runs on every Store."""

import pytest

from support.contract import Driver

STORES = ["sqlite", "redis", "memory", "postgres", "mysql", "valkey", "sentinel", "cluster", "tls", "acl", "unix"]


@pytest.fixture(params=STORES)
def any_store(request, use_store):
    use_store(request.param)
    return request.param


@pytest.fixture
def q(any_store):
    driver = Driver()
    yield driver
    driver.store.close()
