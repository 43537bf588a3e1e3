import json
import shutil
import sqlite3
from contextlib import closing

import pytest

import callq

from support.project import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def example(project, sqlite):
    def activate(name, settings=""):
        shutil.copytree(EXAMPLES / "plugins", "plugins")
        project.write("callq.toml", f'plugins = ["{name}"]\n{settings}')

    return activate


def test_login_sync(project, example):
    example("login_sync")
    callq.do_action("login", 42, "more"), callq.do_action("login", 42)
    assert project.drain("accounts").count("syncing account 42") == 1


def test_request_id(project, example):
    example("request_id")
    project.write("shop.py", "from plugins.request_id import request_id\ndef which(): return request_id.get()")
    code = "import callq, shop\nshop.request_id.set('r-1')\nprint(callq.push(callq.call(callq.push, shop.which)).id)"
    traced, untraced = callq.get(project.python(code).stdout.strip()), callq.push("shop.which")
    project.drain()
    assert (traced.result(0).result(0), untraced.result(0)) == ("r-1", None)


def test_transaction(project, example):
    example("transaction", '[plugin.transaction]\npath = "shop.db"')
    project.write(
        "shop.py",
        """
        from plugins.transaction import database
        def add(n):
            database.get().execute("INSERT INTO numbers VALUES (?)", [n])
            return 1 / n
        """,
    )
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE numbers (n)")
        callq.push_many({"callback": "shop.add", "args": [n]} for n in (1, 0, 2))
        project.drain()
        assert database.execute("SELECT n FROM numbers").fetchall() == [(1,), (2,)]


def test_report_failures(project, example):
    example("report_failures")
    handle = callq.push("jobs.boom", backoff=0)
    project.drain()
    assert json.loads((project.folder / "failures.jsonl").read_text()) == {
        "id": handle.id,
        "callback": "jobs.boom",
        "error": "boom",
    }


def test_inject(project, example):
    example("inject")
    project.write(
        "shop.py", "class Audit:\n def __init__(self, log): self.log = log\n def handle(self): return self.log.name"
    )
    handle = callq.push("shop.Audit")
    project.drain()
    assert handle.result(0) == "shop"


def test_the_demo_indexes_files_with_one_retry_and_one_failure(project):
    shutil.copytree(EXAMPLES / "indexer", ".", dirs_exist_ok=True)
    runs = project.python((EXAMPLES / "indexer/push.py").read_text()).stdout.strip()
    assert "1 failed, 1 retrying" in project.callq("process", "--limit", runs).stdout
    assert "json/decoder.py  JSONDecodeError" in (project.folder / "index.txt").read_text()
